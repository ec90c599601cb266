"""What a job's key holds, and what becomes of the thresholds that it leaves out."""

import json
from datetime import UTC, datetime

import pytest
from pydantic import create_model

from execubench.analysis.merging import merged_grid
from execubench.analysis.pooling import cell_parts_of
from execubench.analysis.stages import parse_stage, raw_problems, record_problems
from execubench.analysis.summarise import rebuild
from execubench.analysis.tables import read_table
from execubench.compare.rows import row_of
from execubench.devices.android.readings import parse_readings
from execubench.engines.builtin.build import TORCH_STUBS
from execubench.engines.builtin.engine import Builtin
from execubench.engines.runners.binary import Binary
from execubench.harness.job import run_job
from execubench.harness.measurement import is_spoiled, was_contended
from execubench.models.files import ModelFiles
from execubench.plans.jobs import stored_replicates
from execubench.schemas.job import JobRecord
from execubench.schemas.pairs import ArmSpec, ComparisonSpec, Design
from execubench.schemas.protocol import BASELINE, Procedure, Protocol, Thresholds, TimingThresholds
from execubench.schemas.sample import SampleRecord
from execubench.store.base import GRID, new_job_id
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import seal, write_record
from tests.support.frozen import ARCHIVES, LLM_COMPARISON, unpacked
from tests.support.measurement import CASES, FIXTURES, TOKENIZER, Events, Phone, engine_of, spec_of

SPEC = spec_of(CASES["speed"])
OTHER = {"cooldown": "never", "fixed_performance": True, "cache_mode": "off"}


def with_protocol(spec=SPEC, **changed):
    return spec.model_copy(update={"protocol": spec.protocol.model_copy(update=changed)})


def with_another(name):
    return with_protocol(**{name: OTHER.get(name, 77)})


def comparison_key(spec):
    design = Design(margin=0.05, comparisons=1, critical_t={4: 3})
    return ComparisonSpec(arms=(ArmSpec(launch=spec),) * 2, design=design).work_key()


@pytest.mark.parametrize("name", Protocol.model_fields)
def test_a_setting_counts_only_if_the_harness_acts_on_it(name):
    other = with_another(name)
    acts = name in Procedure.model_fields
    assert (other.work_key() != SPEC.work_key()) == (other.protocol_sha256 != SPEC.protocol_sha256) == acts
    assert (comparison_key(other) != comparison_key(SPEC)) == (acts or name in TimingThresholds.model_fields)


def test_a_changed_default_changes_the_key_and_the_pool():
    def spec(protocol):
        return SPEC.model_copy(update={"protocol": protocol})

    later = create_model("Later", __base__=Protocol, warmups=(int, 5))
    for hashed in (lambda each: each.work_key(), lambda each: each.protocol_sha256):
        assert hashed(spec(later())) == hashed(spec(Protocol(warmups=5))) != hashed(spec(Protocol()))
        assert hashed(spec(later(warmups=3))) == hashed(spec(Protocol()))


def test_the_measurement_version_counts_and_wording_does_not():
    assert SPEC.model_copy(update={"measurement_version": 99}).work_key() != SPEC.work_key()

    def key(reason):
        (work,) = SPEC.workloads
        empty = work.buckets[0].model_copy(update={"name": "long", "not_applicable": reason})
        work = work.model_copy(update={"buckets": [*work.buckets, empty]})
        return SPEC.model_copy(update={"workloads": [work]}).work_key()

    assert key("It is too long.") == key("It exceeds the window.") != SPEC.work_key()


def test_of_the_runner_only_the_libraries_count_unless_it_is_the_users_own(tmp_path):
    def identity(loader, program="1", stub="2", library="3"):
        hashes = {"runner": program, "libexecutorch.so": library, **dict.fromkeys([*TORCH_STUBS, "_C.so"], stub)}
        binary = Binary(tmp_path / "runner", {tmp_path / name: mark * 64 for name, mark in hashes.items()})
        return Builtin(binary=binary, executorch="1.5.1", loader=loader).identity(1, Protocol())

    assert identity("ld.so") == identity("ld.so", program="4", stub="5") != identity("ld.so", library="4")
    assert identity(None).engine_sha256 != identity(None, program="4").engine_sha256


@pytest.fixture
def store(tmp_path):
    return LocalStore(tmp_path / "store")


def crowd(folder):
    """Give a job samples by which other processes took 70% of the cores."""
    times = [0, RawJob(folder).requests[-1].ended_ns + 10**9]
    counters = {"trigger": "cooldown", "engine_run_ms": 0, "engine_wait_ms": 0, "cores": 2}
    samples = [SampleRecord(t_ns=at, busy_ms=int(1.4 * at / 1e6), **counters) for at in times]
    (folder / "samples.jsonl").write_text("".join(f"{each.model_dump_json(exclude_none=True)}\n" for each in samples))


def measured(store, spec):
    folder = store.raw(new_job_id(spec))
    case = CASES["speed"]
    events = Events(store.root.parent / "events")
    files = ModelFiles("model", FIXTURES / case.pte, TOKENIZER, None)
    record = run_job(spec, folder, files, Phone(store.root.parent, events), engine_of(case, None, events))
    crowd(folder)
    write_record(folder / "job.json", record.model_copy(update={"contended": spec.protocol.contended_load_share < 0.7}))
    seal(folder)
    return RawJob(folder)


def judged(store, **thresholds):
    grid = merged_grid(store, [])
    jobs = [job.model_copy(update={"thresholds": Thresholds(**thresholds)}) for job in grid.jobs]
    return grid.model_copy(update={"jobs": jobs, "created": datetime.now(UTC)})


def test_a_stored_job_is_judged_by_the_thresholds_of_the_run(store):
    raw = measured(store, SPEC)
    assert raw.job.sources_sha256
    (usual,) = rebuild(judged(store), store, None).cells
    assert (usual.flags, usual.caveats, usual.thresholds) == ({"contended": 2}, [], Thresholds())

    (other,) = rebuild(judged(store, contended_load_share=0.8, clock_capped_share=0.05), store, None).cells
    assert (other.id, other.flags, other.thresholds.contended_load_share) == (usual.id, {}, 0.8)
    assert other.caveats == [
        "Even when idle, the device holds its fastest cores to 90% of their top clock.",
        "Judged with clock_capped_share 0.05, contended_load_share 0.8.",
    ]
    assert [row["flags"] for row in read_table(store.tables(raw.job.job_id), "requests")] == [[], []]


def test_a_table_that_another_run_has_rewritten_gives_this_runs_flags(store):
    raw = measured(store, SPEC)
    tables = store.tables(raw.job.job_id)
    (entry,) = judged(store).jobs
    parse_stage(RawJob(raw.folder, Thresholds(contended_load_share=0.8)), tables)
    (part,) = cell_parts_of(entry, raw, tables)
    assert [row["flags"] for row in part.requests] == [["contended"]] * 2


def test_report_judges_a_whole_cell_by_the_thresholds_of_its_newest_run(store):
    measured(store, SPEC)
    measured(store, with_protocol(contended_load_share=0.65).model_copy(update={"replicate": 2}))
    assert [job.thresholds.contended_load_share for job in merged_grid(store, []).jobs] == [0.65, 0.65]
    runs = []
    for share in (0.9, 0.8):
        grid = judged(store, contended_load_share=share)
        runs.append(store.results(grid.run_id))
        runs[-1].mkdir(parents=True)
        write_record(runs[-1] / GRID, grid)
    for named, share in (([], 0.8), (runs[:1], 0.9), (runs[::-1], 0.8)):
        assert [job.thresholds.contended_load_share for job in merged_grid(store, named).jobs] == [share] * 2


@pytest.mark.parametrize(("own", "asked", "answers"), [(0.6, 0.6, False), (0.6, 0.8, True), (0.8, 0.6, False)])
def test_a_contended_job_answers_if_the_runs_thresholds_allow_it(store, own, asked, answers, monkeypatch):
    monkeypatch.delenv("EXECUBENCH_REUSE_CONTENDED", raising=False)
    measured(store, with_protocol(contended_load_share=own))
    assert bool(stored_replicates(store, with_protocol(contended_load_share=asked))) == answers


def test_a_stricter_threshold_flags_a_quiet_job_and_keeps_it(store):
    folder = measured(store, with_protocol(contended_load_share=0.8)).folder
    samples = [each.model_copy(update={"cores": 4}) for each in RawJob(folder).samples]
    (folder / "samples.jsonl").write_text("".join(f"{each.model_dump_json()}\n" for each in samples))
    strictly = RawJob(folder, Thresholds(contended_load_share=0.2))
    assert was_contended(strictly)
    assert not is_spoiled(strictly)


def test_a_comparisons_launches_are_judged_by_the_thresholds_of_its_sweep(tmp_path):
    store = unpacked("store-0.2", tmp_path)
    (stated,) = json.loads((store.results(LLM_COMPARISON) / "compare.json").read_text())["models"]
    crowd(next(store.folder(stated["folder"]).glob("000-*")))

    def row(share):
        thresholds = Thresholds(contended_load_share=share, contended_wait_share=1)
        return row_of(store, stated["folder"], stated["model"], "host", 1, None, thresholds)

    assert (row(1).contended_launches, row(1).thresholds.contended_load_share) == (0, 1)
    assert row(0.6).contended_launches == 1


@pytest.mark.parametrize("archive", ARCHIVES)
def test_jobs_of_earlier_releases_validate_and_an_altered_one_is_caught(archive, tmp_path):
    store = unpacked(archive, tmp_path)
    jobs = [RawJob(file.parent) for file in sorted(store.root.rglob("job.json"))]
    assert {each.job.spec.measurement_version for each in jobs} == {0}
    assert [problem for each in jobs for problem in raw_problems(each)] == []
    file = jobs[0].folder / "job.json"
    stored = file.read_text()
    for change in ({"warmups": 50}, {"clock_drop_share": 0.99}):
        job = json.loads(stored)
        job["spec"]["protocol"] |= change
        file.write_text(json.dumps(job))
        assert "cache_key is" in record_problems(RawJob(file.parent))[0]


def test_a_setting_that_an_old_job_lacks_has_the_value_of_its_time(tmp_path, monkeypatch):
    job = json.loads(next(unpacked("store-0.1", tmp_path).root.glob("raw/*/job.json")).read_text())
    job["spec"]["protocol"].pop("max_soc_c", None)
    monkeypatch.setitem(BASELINE, "max_soc_c", 60)  # As if the default had been another then.
    record = JobRecord.model_validate(job)
    assert (record.spec.protocol.max_soc_c, record.spec.cache_key()) == (60, record.cache_key)


SHARED = "".join(f"Temperature{{mValue=40.0, mType={kind}, mName=chip, mStatus=0}}\n" for kind in (0, 1, 9))


@pytest.mark.parametrize(
    ("text", "field", "then", "forged"),
    [
        ("Thermal Status: 0\n", "thermal_status", 0, 3),
        (f"Thermal Status: 0\nCurrent temperatures from HAL:\n{SHARED}", "soc_c", None, 30),
    ],
)
def test_sensor_text_that_is_read_otherwise_today_is_no_broken_evidence(text, field, then, forged, tmp_path):
    def problems(archive, value):
        folder = unpacked(archive, tmp_path / archive).folders("raw")[0]
        values = parse_readings({"thermalservice": text}) | {field: value}
        sample = SampleRecord(t_ns=0, trigger="tick", raw={"thermalservice": text}, **values)
        (folder / "samples.jsonl").write_text(f"{sample.model_dump_json()}\n")
        return record_problems(RawJob(folder))

    assert problems("store-0.1", then) == []
    assert f"{field} is" in problems("store-0.1", forged)[0]
    assert f"{field} is" in problems("store-0.2", then)[0]
