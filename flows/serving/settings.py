"""Prefect reads its settings when it is imported, so they are set here first. This module must not import it."""

import logging
import os
from pathlib import Path

from execubench.common.locations import cache_dir

LOOPBACK_ONLY = "EXECUBENCH_LOOPBACK_ONLY"
NO_ANALYTICS = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
# Their polling would take processor time from the model that is being measured.
IDLE_SERVICES = (
    "CANCELLATION_CLEANUP",
    "CLEANUP_RECONCILER",
    "FOREMAN",
    "LATE_RUNS",
    "PAUSE_EXPIRATIONS",
    "REPOSSESSOR",
    "SCHEDULER",
    "TRIGGERS",
)
NO_IDLE_SERVICES = {f"PREFECT_SERVER_SERVICES_{service}_ENABLED": "false" for service in IDLE_SERVICES}
# Nobody watches a private server. It writes task runs in bulk, the last as it stops, and keeps no feed of events.
PRIVATE_SERVER = NO_IDLE_SERVICES | {
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "10000",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "30",
}


def configure_prefect(verbose: bool = False) -> None:
    """Set Prefect's defaults. The user's own variables win, and the user's profile still says which server to use."""
    own_home = {"PREFECT_HOME": str(cache_dir("prefect")), "PREFECT_PROFILES_PATH": str(profiles_file())}
    client = {
        # The command line prints its own progress and errors. The server still gets every log line.
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO" if verbose else "CRITICAL",
        "PREFECT_LOGGING_EXTRA_LOGGERS": "execubench",
        "PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW": "ignore",
        "PREFECT_INTERNAL_LOGGING_LEVEL": "ERROR" if verbose else "CRITICAL",
        "PREFECT_API_REQUEST_TIMEOUT": "20",
    }
    logging.raiseExceptions = verbose  # Otherwise Prefect prints a traceback for each log line that it can't send.
    set_defaults(NO_ANALYTICS | client | ({} if "PREFECT_HOME" in os.environ else own_home))
    # Otherwise a proxy would get the calls to the private server, and its password.
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if direct != "*":
        os.environ.update(dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(filter(None, [direct, "127.0.0.1"]))))


def set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def profiles_file() -> Path:
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect"))
    return Path(os.environ.get("PREFECT_PROFILES_PATH") or home / "profiles.toml").expanduser()
