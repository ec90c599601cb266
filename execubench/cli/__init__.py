"""The command line. A command imports what it needs when it runs, so that ``--help`` answers at once."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from execubench import __version__
from execubench.cli import (
    budget,
    compare,
    datasets,
    devices,
    doctor,
    evidence,
    farm,
    grade,
    history,
    host,
    inspect,
    models,
    operate,
    run,
    task,
)
from execubench.cli.common import debug_option, debugging
from execubench.cli.repeats import warn_of_repeats
from execubench.cli.streams import tolerate_closed_pipes
from execubench.common.startup import collect_garbage_less_often, skip_exit_handlers
from execubench.common.text import printable
from execubench.errors import ExecubenchError, in_words

INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="execubench")
@debug_option
def execubench() -> None:
    """Benchmark compiled ExecuTorch models: will it fit, how fast is it, and is it still right?

    Exit codes: 0 done; 1 bad input or a failure; 2 evidence incomplete or altered; 3 a gate said no; 4 undecided.
    """


EVIDENCE = (evidence.report, evidence.verify, evidence.trace, evidence.validate, history.history)
COMMANDS = (run.run, inspect.inspect, grade.grade, doctor.doctor, operate.ui, operate.publish, budget.budget, *EVIDENCE)
GROUPS = (
    task.task,
    compare.compare,
    datasets.datasets,
    devices.devices,
    farm.devicefarm,
    budget.pilot,
    host.host,
    models.models,
)
for command in (*COMMANDS, *GROUPS):
    execubench.add_command(command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    collect_garbage_less_often()
    tolerate_closed_pipes()
    for request_to_stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(request_to_stop) != signal.SIG_IGN:  # As under nohup.
            signal.signal(request_to_stop, signal.default_int_handler)
    code = _exit_code(arguments)
    if skip_exit_handlers.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def _exit_code(arguments: Sequence[str] | None) -> int:
    try:
        warn_of_repeats(execubench, sys.argv[1:] if arguments is None else arguments)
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
