"""The command line. A command imports what it needs when it runs, so that ``--help`` answers at once."""

import io
import os
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn, TextIO

import click

from execubench import __version__
from execubench.cli import compare, datasets, devices, evidence, farm, host, models, run, task
from execubench.cli.common import debug_option, debugging
from execubench.common.startup import collect_garbage_less_often, skip_exit_handlers
from execubench.common.text import printable
from execubench.errors import ExecubenchError, in_words

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="execubench")
def execubench() -> None:
    """Benchmark compiled ExecuTorch models: will it fit, how fast is it, and is it still right?

    Exit codes: 0 done; 1 bad input or a failure; 2 evidence incomplete or altered; 3 a gate said no; 4 undecided.
    """


def _add_debug_option(command: click.Command) -> None:
    debug_option(command)
    for each in command.commands.values() if isinstance(command, click.Group) else ():
        _add_debug_option(each)


for module in (run, compare, evidence, models, datasets, devices, farm, host, task):
    for command in module.COMMANDS:
        execubench.add_command(command)
_add_debug_option(execubench)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    collect_garbage_less_often()
    stdout = _tolerate_bad_streams()
    for request_to_stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(request_to_stop) != signal.SIG_IGN:  # As under nohup.
            signal.signal(request_to_stop, signal.default_int_handler)
    code = _exit_code(arguments)
    sys.stdout.flush()
    if stdout and stdout.failure:
        click.echo(f"Error: Can't write the output: {stdout.failure.strerror}. Send it elsewhere.", err=True)
        code = code or 1
    if skip_exit_handlers.is_set():
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def _exit_code(arguments: Sequence[str] | None) -> int:
    try:
        _warn_of_repeats(execubench, sys.argv[1:] if arguments is None else arguments)
        return int(execubench.main(arguments, prog_name="execubench", standalone_mode=False) or 0)
    except click.ClickException as error:
        # click's own code for bad usage is 2, which here means altered evidence.
        error.show()
        return 1
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted.", err=True)
        return INTERRUPTED
    except Exception as error:
        if debugging():
            raise
        click.echo(f"Error: {printable(in_words(error))}", err=True)
        return error.exit_code if isinstance(error, ExecubenchError) else 1


def _warn_of_repeats(command: click.Command, arguments: Sequence[str], parent: click.Context | None = None) -> None:
    """Name each option that takes one value and was given several. click keeps the last, and says nothing."""
    context = click.Context(command, parent, resilient_parsing=True, **command.context_settings)
    _, rest, given = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(given).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
            click.echo(f"Warning: {option.opts[0]} takes one value here, so only the last is used.", err=True)
    if isinstance(command, click.Group) and rest and rest[0] in command.commands:
        _warn_of_repeats(command.commands[rest[0]], rest[1:], context)


class _Tolerant(io.FileIO):
    """A standard stream that can't end a run.

    Its reader may leave, as `head` does, and the exit code must not depend on that. Any other failure is kept.
    """

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            pass
        except OSError as error:
            self.failure = error
        return memoryview(data).nbytes


def _tolerate_bad_streams() -> _Tolerant | None:
    """Replace the standard streams, and return the file behind stdout."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, so the next file to be opened would get its number.
            descriptor = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w", encoding="utf-8", closefd=False))
    try:
        out, err = (_Tolerant(stream.fileno(), "w", closefd=False) for stream in (sys.stdout, sys.stderr))
    except io.UnsupportedOperation:  # A caller's stream in memory can't fail.
        return None
    sys.stdout, sys.stderr = _as_text(out, sys.stdout), _as_text(err, sys.stderr)
    return out


def _as_text(raw: _Tolerant, like: TextIO) -> TextIO:
    return io.TextIOWrapper(io.BufferedWriter(raw), like.encoding, like.errors, line_buffering=True)
