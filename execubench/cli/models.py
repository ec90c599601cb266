"""``execubench models``"""

import click


@click.group()
def models() -> None:
    """Export models."""
