"""The store seam. Every form passes every test, seen from two machines."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from execubench.analysis.merging import merged_grid
from execubench.devicefarm.budget.cost import History
from execubench.devices.phones import farm_phones
from execubench.errors import ExecubenchError
from execubench.store import s3
from execubench.store.base import new_job_id
from execubench.store.opening import open_store
from execubench.store.raw import RawJob
from execubench.store.records import is_sealed, seal, seal_problems
from tests.support.scripted_engine import planned, scripted_job

pytestmark = pytest.mark.integration

KEY = "ab" * 32
NAME = f"raw/tiny-smoke-{KEY[:12]}-r1-000000"


@pytest.fixture(params=["local", "s3"])
def machine(request, tmp_path, monkeypatch):
    """Return a function that opens the one store on a machine of some name."""
    address = tmp_path / "store"
    if request.param == "s3":
        address = f"s3://{request.getfixturevalue('s3_bucket')}/team"
        s3._client.cache_clear()

    def opened(name):
        monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / name))
        return open_store(address)

    return opened


def filled(store, name=NAME):
    folder = store.folder(name)
    (folder / "inner").mkdir(parents=True)
    (folder / "inner/a file.txt").write_text("é")
    return folder


def stored_job(store, tmp_path, change=lambda text: text):
    scratch = scripted_job(planned("smoke", rows=2), lambda ask: "Paris", tmp_path / "job")
    folder = store.raw(new_job_id(scratch.job.spec))
    folder.parent.mkdir(parents=True, exist_ok=True)
    scratch.folder.rename(folder)
    record = (folder / "job.json").read_text().replace('"job_id": "job"', f'"job_id": "{folder.name}"')
    (folder / "job.json").write_text(change(record))
    store.seal(folder)
    return RawJob(folder).job


def test_a_sealed_folder_is_whole_on_another_machine(machine):
    first = machine("first")
    first.seal(filled(first))
    folder = machine("second").folder(NAME)
    assert (folder / "inner/a file.txt").read_text() == "é"
    assert seal_problems(folder) == []


def test_a_folder_that_nobody_made_is_not_there(machine):
    store = machine("first")
    assert not store.folder(NAME).exists()
    assert store.folders("raw") == []
    assert store.read_document("ledger/none.json") is None


def test_listing_finds_folders_by_kind_and_by_name(machine):
    first = machine("first")
    for name in ("raw/b-one", "raw/a-one", "raw/a-two", "probes/a-one"):
        first.seal(filled(first, name))
    second = machine("second")
    assert [folder.name for folder in second.folders("raw", "-one")] == ["a-one", "b-one"]
    assert second.folders("raw", "[ab]") == []
    assert second.job_ids() == ["a-one", "a-two", "b-one"]
    assert all(map(is_sealed, second.folders("raw")))


def test_only_a_folder_that_is_sealed_and_unaltered_is_sound(machine):
    store = machine("first")
    folder = filled(store)
    assert store.sound_folders("raw", KEY) == []
    store.seal(folder)
    assert store.sound_folders("raw", KEY) == [folder]
    (folder / "inner/a file.txt").write_text("e")
    assert store.sound_folders("raw", KEY) == []


def test_a_folder_whose_process_died_after_sealing_it_reaches_the_others(machine):
    first = machine("first")
    seal(filled(first))
    first.folders("raw")
    assert is_sealed(machine("second").folder(NAME))


def test_callers_get_another_machines_jobs_without_asking_for_them(machine, tmp_path):
    job = stored_job(machine("first"), tmp_path)
    assert machine("second").raw_job(job.job_id).job == job
    assert [raw.job for raw in machine("third").complete_jobs(job.spec)] == [job]
    assert [each.job_id for each in merged_grid(machine("fourth"), []).jobs] == [job.job_id]


def test_a_fresh_machine_knows_the_rates_that_another_measured(machine, tmp_path):
    (phone,) = farm_phones("farm:pixel-10")

    def on_the_phone(text):
        record = json.loads(text)
        record["device"]["kind"] = "phone"
        record["device"]["facts"]["name"] = {"value": phone.name, "provenance": "reported", "source": "a test"}
        return json.dumps(record)

    stored_job(machine("first"), tmp_path, on_the_phone)
    assert History(machine("second")).generation_seconds("scripted", phone).keys() == {"smoke"}


def test_a_shared_file_is_on_the_next_machine(machine):
    first = machine("first")
    (first.root / "inventory").mkdir(parents=True, exist_ok=True)
    (first.root / "inventory/org.json").write_text("{}")
    first.share(first.root / "inventory/org.json")
    assert (machine("second").root / "inventory/org.json").read_text() == "{}"


def test_no_change_to_a_document_is_lost(machine):
    stores = [machine("first"), machine("second")]

    def add(number):
        def appended(text):
            time.sleep(random.Random(number).random() / 50)
            return json.dumps([*json.loads(text or "[]"), number])

        stores[number % 2].update_document("ledger/x.json", appended)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(12)))
    assert sorted(json.loads(stores[0].read_document("ledger/x.json"))) == list(range(12))


def test_a_missing_bucket_is_said_in_words(s3_bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path))
    s3._client.cache_clear()
    with pytest.raises(ExecubenchError, match="NoSuchBucket"):
        open_store("s3://no-such-bucket/team")
