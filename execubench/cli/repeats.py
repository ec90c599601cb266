"""click keeps the last value of a repeated option, and says nothing."""

from collections import Counter
from collections.abc import Sequence

import click


def warn_of_repeats(command: click.Command, arguments: Sequence[str]) -> None:
    """Name each option that takes one value and was given several."""
    context = click.Context(command, resilient_parsing=True)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            click.echo(f"Warning: {option.opts[0]} takes one value here, so only the last is used.", err=True)
    if isinstance(command, click.Group) and rest and rest[0] in command.commands:
        warn_of_repeats(command.commands[rest[0]], rest[1:])
