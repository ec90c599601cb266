import json
import os
import secrets
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import boto3
import psutil
import pytest
from hypothesis import settings
from moto.server import ThreadedMotoServer

from execubench.common.startup import collect_garbage_less_often
from tests.support.isolation import isolate

isolate()
collect_garbage_less_often()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# A background job inherits ignored signals, and would pass them on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# huggingface_hub reads its variables as it is imported.
from execubench.devicefarm.package.libraries import libraries_zip  # noqa: E402
from execubench.devicefarm.rehearsal.host import find_python  # noqa: E402
from execubench.engines.builtin.build import ensure_runner  # noqa: E402
from execubench.environments import ensure_runtime, pinned_version  # noqa: E402
from execubench.host import local_model  # noqa: E402
from execubench.models.resolve import resolve_model  # noqa: E402
from execubench.schemas.plan import ModelEntry  # noqa: E402
from execubench.store.opening import LocalStore  # noqa: E402
from tests.stand_in.lab import open_lab, why_not_here  # noqa: E402
from tests.stand_in.phone import attached_phone  # noqa: E402
from tests.support import FIXTURES, SMALL_PLAN, TINY, Cli, running_prefect, skip  # noqa: E402
from tests.support.browser import CHROMIUM, open_tab  # noqa: E402
from tests.support.maven import maven  # noqa: E402, F401
from tests.support.prefect_here import prefect_here  # noqa: E402, F401
from tests.support.records import recorded_runs  # noqa: E402
from tests.support.scripted_farm import scripted_farm  # noqa: E402

pytest_plugins = ["tests.support.tiers", "tests.support.isolation"]


def pytest_xdist_auto_num_workers(config):
    """One more than the cores, since many tests wait for a server or a timeout. Quick ones do not."""
    spare = config.getoption("tier") != ["quick"]
    return len(psutil.Process().cpu_affinity()) + spare if psutil.LINUX else None


def pytest_collection_modifyitems(items):
    """Files that start servers go first, and the UI's before all, so that the workers end together."""
    for fixtures in ({"prefect_api", "_lab"}, {"ui"}):
        slow = {item.path for item in items if fixtures & set(item.fixturenames)}
        items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session")
def third_party_data():
    """Real datasets, official verdicts, and other people's models and templates, which can't be committed."""
    folder = os.environ.get("EXECUBENCH_TEST_DATA")
    if folder == "none":
        pytest.skip("there is no third-party test data here")
    if not folder or not Path(folder).is_dir():
        skip("set EXECUBENCH_TEST_DATA to a folder with the third-party test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def cases():
    """Small files of the kinds that users bring."""
    return FIXTURES / "cases"


@pytest.fixture(scope="session")
def runtime():
    """The Python worker's environment, with torch."""
    return ensure_runtime()


@pytest.fixture(scope="session")
def runners():
    """The built-in engine's default runner, by architecture. The lab has no network to build it with."""
    return {each: ensure_runner(pinned_version(None), each) for each in ("x86_64", "aarch64")}


@pytest.fixture(scope="session")
def tiny():
    return resolve_model(ModelEntry(model=str(TINY)), None)


@pytest.fixture(scope="session")
def served():
    with local_model(ModelEntry(model=str(TINY)), None, threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """A running Prefect server, as an operator would have."""
    with running_prefect(tmp_path_factory.mktemp("prefect")) as api:
        yield api


@pytest.fixture
def plain_cli(tmp_path):
    """For commands that measure nothing, and so need no Prefect server."""
    return Cli(tmp_path)


@pytest.fixture
def cli(tmp_path, prefect_api):
    return Cli(tmp_path, prefect_api.url)


@pytest.fixture(scope="session")
def _first_run(tmp_path_factory, prefect_api):
    cli = Cli(tmp_path_factory.mktemp("first-run"), prefect_api.url)
    (cli.folder / "plan.yaml").write_text(SMALL_PLAN)
    return cli, cli.json("run", "plan.yaml")


@pytest.fixture
def finished(tmp_path):
    """A recorded run of SMALL_PLAN, in the store of `plain_cli` and `cli`, with its `results` and `jobs`."""
    (tmp_path / "plan.yaml").write_text(SMALL_PLAN)
    (run,) = recorded_runs("small_plan", Cli(tmp_path).store)
    return run


@pytest.fixture
def measured(_first_run, cli):
    """A private copy of a run of SMALL_PLAN on this machine, so its jobs are cached, with the JSON that it printed."""
    original, outcome = _first_run
    shutil.copytree(original.store, cli.store)
    shutil.copy(original.folder / "plan.yaml", cli.folder)
    return json.loads(json.dumps(outcome).replace(str(original.store), str(cli.store)))


@pytest.fixture(scope="session")
def _lab(tmp_path_factory, runtime, runners):
    if reason := why_not_here():
        skip(reason)
    with open_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="session")
def libraries():
    """Built before the test enters a namespace with no network."""
    return libraries_zip(find_python() is None, simulators=False)


@pytest.fixture
def lab(_lab):
    """The test runs in a network namespace with an adb server, and no phone yet."""
    with _lab.entered():
        yield _lab


@pytest.fixture
def phone(lab, runtime):
    with attached_phone(lab, runtime) as phone:
        yield phone


@pytest.fixture(scope="session")
def lab_prefect(_lab):
    with ExitStack() as stack:
        with _lab.entered():
            api = stack.enter_context(running_prefect(_lab.folder / "prefect"))
        yield api


@pytest.fixture
def phone_cli(lab_prefect, lab, tmp_path):
    return Cli(tmp_path, lab_prefect.url)


@pytest.fixture
def tab():
    if not CHROMIUM:
        skip("install Chromium")
    with open_tab() as tab:
        yield tab


@pytest.fixture
def farm():
    with scripted_farm() as service:
        yield service


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path / "store")


@pytest.fixture
def s3_bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    name = f"bucket-{secrets.token_hex(4)}"
    boto3.client("s3").create_bucket(Bucket=name, CreateBucketConfiguration={"LocationConstraint": "us-west-2"})
    yield name
    server.stop()
