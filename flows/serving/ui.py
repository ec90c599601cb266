"""A Prefect server with its UI, a work pool, a worker and every deployment, for as long as one command runs."""

import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType
from prefect.workers.process import ProcessWorker

from execubench.common.child import child, describe_exit, log_tail
from execubench.common.files import write_text
from execubench.common.locations import cache_dir
from execubench.errors import ExecubenchError
from execubench.flows.scan import scan
from execubench.flows.serving.deployments import NIGHTLY, POOL
from execubench.flows.serving.reports import serving_reports
from execubench.flows.serving.server import PREFECT, UI_ADDRESS, Server
from execubench.flows.serving.stranded import end_stranded_runs
from execubench.store.opening import LASTING_FOLDER
from execubench.tasks.prefect_api import using_server

# Prefect gives a flow that is being stopped 30 s, in which it stops its paid runs.
WORKER_GRACE_S = 45
WORKER = {"PREFECT_WORKER_QUERY_SECONDS": "2", "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "INFO"}


def serve_ui(port: int, deployments: Sequence[Mapping[str, Any]], ready: Callable[[str], None]) -> None:
    """Serve the UI until Ctrl-C, or until the server or the worker ends."""
    home = cache_dir("prefect")
    url = f"http://127.0.0.1:{port}"
    _require_free(port)
    with ExitStack() as stack:
        # Prefect would copy its UI into its own package, which may be read-only.
        variables = {"PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"), "PREFECT_UI_API_URL": "/api"}
        started = stack.enter_context(Server(port, "ui.log", variables))
        started.wait_until_ready()
        server = started.process
        stack.enter_context(using_server(started.url))
        stack.enter_context(serving_reports(port + 1))
        _register(deployments)
        end_stranded_runs([*(each["name"] for each in deployments), scan.name])
        write_text(home / UI_ADDRESS, started.url)
        stack.callback((home / UI_ADDRESS).unlink, missing_ok=True)
        output = stack.enter_context((home / "worker.log").open("wb"))
        arguments = ["worker", "start", "--pool", POOL, "--type", "process", "--name", POOL]
        env = WORKER | {"PREFECT_API_URL": started.url, LASTING_FOLDER: str(Path.cwd())}
        worker = stack.enter_context(
            child(Path(sys.executable), PREFECT, arguments, env=env, stdout=output, grace_s=WORKER_GRACE_S)
        )
        ready(url)
        while server.poll() is None and worker.poll() is None:
            time.sleep(0.5)
        name, ended, log = ("server", server, "ui.log") if worker.poll() is None else ("worker", worker, "worker.log")
        raise ExecubenchError(
            f"Prefect's {name} {describe_exit(ended.returncode)}. Its log ends:\n{log_tail(home / log)}"
        )


def checked_cron(cron: str) -> str:
    try:
        return Cron(cron).cron or cron
    except ValueError:
        raise ExecubenchError(f"{cron!r} is no cron schedule. Write it as '{NIGHTLY}', or `off`.") from None


def _require_free(port: int) -> None:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise ExecubenchError(f"Can't listen on port {port}: {error.strerror}. Pass another --port.") from None


def _register(deployments: Sequence[Mapping[str, Any]]) -> None:
    # With its template given, the server does not fetch one from the internet.
    pool = WorkPoolCreate(name=POOL, type="process", base_job_template=ProcessWorker.get_default_base_job_template())
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(pool)
    for each in deployments:
        RunnerDeployment.from_flow(
            resolve_name(":".join(each["entrypoint"].rsplit(".", 1))),
            name=each["name"],
            parameters=each["parameters"],
            schedules=[Cron(one["cron"], timezone=one["timezone"]) for one in each["schedules"]],
            work_pool_name=POOL,
            job_variables={"working_dir": str(Path.cwd())},
            entrypoint_type=EntrypointType.MODULE_PATH,
        ).apply()
