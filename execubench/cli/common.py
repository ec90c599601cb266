"""Options and output that commands share."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import click

from execubench.api import DEFAULT_STORE
from execubench.common.text import printable

log = logging.getLogger("execubench")


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + self.format(record)), file=sys.stderr, flush=True)


def _set_up_logging(_context: click.Context, _parameter: click.Parameter, debug: bool) -> None:
    if not any(isinstance(handler, _Progress) for handler in log.handlers):
        log.addHandler(_Progress())
        log.setLevel(logging.INFO)
        log.propagate = False
    if debug:
        log.setLevel(logging.DEBUG)


def _store_folder(_context: click.Context, _parameter: click.Parameter, address: str) -> Path:
    """Return a store's folder. For a store in S3 that is its copy here, which knows its address."""
    if "://" in address or not address.strip():
        from execubench.store.opening import open_store

        return open_store(address).root
    if Path(address).is_file():
        raise click.BadParameter(f"{address} is a file.")
    return Path(address)


def debugging() -> bool:
    return log.level == logging.DEBUG


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """Leave out the repeatable flags that were not given. To `execubench.api` an empty list is a mistake."""
    return {name: value for name, value in flags.items() if value != ()}


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def say(text: str) -> None:
    """Print a result. Progress goes through ``logging``, to stderr."""
    click.echo(printable(text))


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)

debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, is_eager=True, callback=_set_up_logging, help="Show tracebacks."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on stdout.")
details_option = click.option("--details", is_flag=True, help="With several models, print each one's tables too.")
runtime_option = click.option("--runtime", metavar="VERSION", help="ExecuTorch version. [default: the pinned one]")
store_option = click.option(
    "--store",
    callback=_store_folder,
    metavar="DIR",
    envvar="EXECUBENCH_STORE",
    default=DEFAULT_STORE,
    show_default=True,
    show_envvar=True,
    help="Folder or s3:// address for raw files and results.",
)
data_dir_option = click.option(
    "--data-dir", type=FOLDER, envvar="EXECUBENCH_DATA_DIR", show_envvar=True, help="Folder with local dataset files."
)
