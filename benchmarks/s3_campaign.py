"""Reserving v1 on a loopback S3 that holds 5,000 folders, and answers each request 30 ms late."""

import logging
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from multiprocessing import get_context
from multiprocessing.queues import Queue
from pathlib import Path
from typing import Any

FOLDERS = 5000
LATE_S = 0.03
TARGET_S = 60
BUCKET = "campaign"
# No model is downloaded, so the rows are outlined as in a dry run.
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_SESSION_TOKEN": "",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_DEFAULT_REGION": "us-east-1",
    "HF_HUB_OFFLINE": "1",
}


def main() -> bool:
    context = get_context("spawn")
    ports: Queue[int] = context.Queue()
    server = context.Process(target=_serve, args=[ports], daemon=True)
    server.start()
    try:
        with tempfile.TemporaryDirectory() as cache, context.Pool(1) as pool:
            return pool.apply_async(_reserve, [ports.get(timeout=120), cache]).get(timeout=1800)
    finally:
        server.kill()


def _serve(ports: "Queue[int]") -> None:
    from moto.core.models import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
    backend.create_bucket(BUCKET, "us-east-1")
    for number in range(FOLDERS):
        backend.put_object(BUCKET, f"raw/other-speed-{number:012x}-r1-000000/manifest.json", b"{}")
    app: Any = create_backend_app("s3")

    def late(environment: dict[str, Any], respond: Callable[..., Any]) -> Iterable[bytes]:
        time.sleep(LATE_S)
        return list(app(environment, respond))

    server = make_server("127.0.0.1", 0, late, threaded=True)
    ports.put(server.server_port)
    server.serve_forever()


def _reserve(port: int, cache: str) -> bool:
    os.environ.update(VARIABLES, AWS_ENDPOINT_URL_S3=f"http://127.0.0.1:{port}", EXECUBENCH_CACHE=cache)
    from execubench.devicefarm.rehearsal.server import serving
    from execubench.devicefarm.rehearsal.service import FarmService
    from execubench.devicefarm.runs.steps import farm_session
    from execubench.devices.phones import farm_phones
    from execubench.pipeline.benchmark import planned_run
    from execubench.plans.load import load_plan
    from execubench.store.opening import open_store

    plan = load_plan("v1").model_copy(update={"max_device_minutes": 1e7})
    with serving(service := FarmService(Path(cache), farm_phones("farm:all"), lambda job: "PASSED")):
        os.environ.update(AWS_ENDPOINT_URL_DEVICE_FARM=service.url, EXECUBENCH_PROJECT_ARN=service.project_arn)
        started = time.perf_counter()
        store = open_store(f"s3://{BUCKET}")
        with planned_run(plan, store, dry_run=True) as planned:
            campaign = planned.campaign
            assert campaign
            # A run passes the gate before Prefect starts, in its own task, and once more before it reserves.
            for _ in range(3):
                campaign.gate()
            with farm_session(campaign.site, store) as session:
                runs = campaign.reserve(session, math.inf).reservation.runs
                planned.first.paid_entries(runs)
                seconds = time.perf_counter() - started
    verdict = "met" if seconds < TARGET_S else "MISSED"
    print(f"  {len(runs):,} runs planned and reserved in {seconds:.0f} s, target {TARGET_S} s: {verdict}")
    return seconds < TARGET_S
