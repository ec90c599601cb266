"""Makes the log of a run from a form say what execubench does, and little else."""

import logging

CRASH = "Crash detected! Execution was "
STOPS = ("aborted by a termination signal", "aborted by an interrupt signal", "cancelled")


def set_up_run_log() -> None:
    logging.getLogger("execubench").setLevel(logging.INFO)
    # Each task would add lines about its state and its hooks, which the run's page shows anyway.
    logging.getLogger("prefect.task_runs").setLevel(logging.WARNING)
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_is_worth_showing)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Leave out the lines about hooks, and those that call a requested stop a crash."""
    said = record.getMessage()
    is_about_a_hook = record.levelno <= logging.INFO and said.startswith(("Running hook", "Hook "))
    return not (is_about_a_hook or said.startswith(tuple(CRASH + how for how in STOPS)))
