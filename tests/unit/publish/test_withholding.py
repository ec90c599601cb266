"""Only what is listed leaves, and nothing that leaves confirms a guess at the rest."""

import csv
import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.analysis.tables import SCHEMAS
from execubench.common.hashing import sha256_file, sha256_json, sha256_text
from execubench.errors import ExecubenchError
from execubench.publish import withholding
from execubench.publish.build import build_publication
from execubench.schemas.base import Model
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.grid import Grid
from execubench.schemas.job import JobRecord
from execubench.schemas.pairs import ComparisonRecord
from execubench.schemas.profile import ProfileRecord
from execubench.schemas.request import RequestRecord
from execubench.schemas.sample import EnergyReading, SampleRecord
from execubench.store.raw import RawJob
from execubench.verification.results import read_results
from tests.support.alterations import edited, found_in, publication_problems, reseal
from tests.support.records import recorded_runs, reported
from tests.support.scripted_engine import planned, scripted_job

pytestmark = pytest.mark.integration


@pytest.fixture
def results(plain_cli):
    """Of images, recordings, questions and a variable. All that is private has PRIVATE in it."""
    (run,) = recorded_runs("private_inputs", plain_cli.store)
    return Path(run["results"])


@pytest.fixture
def out(results, tmp_path):
    build_publication(results, tmp_path / "out", None)
    return tmp_path / "out"


def published_summary(out):
    return read_results(next(out.glob("results/*")))


def test_no_byte_holds_a_name_an_id_or_a_value_and_it_verifies(plain_cli, results):
    in_store = {text for _, text in found_in(plain_cli.store, *PRIVATE)}
    assert in_store == set(PRIVATE)
    said = plain_cli("publish", "latest", "--out", "out").stdout
    out = plain_cli.folder / "out"
    assert found_in(out, "PRIVATE", "private-", "hunter2") == []
    assert not [path for path in out.rglob("*") if "private" in str(path.relative_to(out)).lower()]
    assert said.startswith(f"Took {results.name}, made on ")
    for line in (
        "Of smoke: the prompts",
        "Of file: the scores, any categories",
        "The value of LICENCE_KEY",
        "inputs: 17",
    ):
        assert line in said
    shutil.rmtree(plain_cli.store)
    plain_cli("verify", "out")
    plain_cli("validate", "--runs", "out")
    assert "row-" in plain_cli("trace", "out", "classify", "accuracy", "--json").stdout


PRIVATE = ("PRIVATE-a/PRIVATE-0.png", "PRIVATE-scan.png", "PRIVATE-call-0", '"PRIVATE-3"', "hunter2", "PRIVATE-broken")


def test_every_value_is_as_in_the_store_and_the_owner_can_map_back(results, tmp_path):
    built = build_publication(results, tmp_path / "out", None)
    ours, theirs = read_results(results), published_summary(tmp_path / "out")
    assert {cell.workload for cell in theirs.cells if cell.metrics} >= {"classify", "transcribe", "file", "smoke"}
    with built.originals.open(newline="") as file:
        originals = {row["published"]: row["original"] for row in csv.DictReader(file)}
    assert built.originals.is_relative_to(results.parents[1])
    for private, public in zip(ours.cells, theirs.cells, strict=True):
        assert {name: each.value for name, each in public.metrics.items()} == pytest.approx(
            {name: each.value for name, each in private.metrics.items()}
        )
        assert [originals[job] for job in public.jobs] == private.jobs
        assert [originals[each.row] for each in public.ineligible] == [each.row for each in private.ineligible]
        assert originals.get(public.reason, public.reason) == private.reason
        if public.workload == "transcribe":
            assert originals[public.worst_rows[0]] == private.worst_rows[0].partition(",")[0]
            assert originals[public.key.runtime.environment["LICENCE_KEY"]] == "hunter2-PRIVATE"


def test_no_hash_leaves_that_a_guess_could_be_tested_against(results, out):
    hashes = {sha256_file(file) for file in results.iterdir()} | {
        cell.id[-8:] for cell in read_results(results).cells if cell.key
    }
    for raw in map(RawJob, results.parents[1].glob("raw/*")):
        hashes |= {raw.job.cache_key[:12], *(sha256_file(raw.folder / name) for name in ("job.json", "manifest.json"))}
        (work,) = raw.job.spec.workloads
        if work.name != "smoke":
            hashes |= {work.buckets[0].dataset.sha256[:12], *(sha256_text(row.id)[:12] for row in work.rows)}
            hashes |= {sha256_json(row.data) for row in work.rows}
        if work.name in ("file", "transcribe"):
            asked = [each for each in raw.requests if each.phase == "measure"]
            hashes |= {sha256_text(each.prompt or each.reply) for each in asked}
            hashes |= {sha256_json([each.reply]) for each in asked}
    assert found_in(out, *hashes) == []


def test_what_stands_for_a_name_depends_on_this_machines_key(results, out, tmp_path, monkeypatch):
    again = build_publication(results, tmp_path / "again", None)
    assert sha256_file(out / "publication.json") == sha256_file(tmp_path / "again/publication.json")
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "another machine"))
    build_publication(results, tmp_path / "elsewhere", None)
    with again.originals.open(newline="") as file:
        assert found_in(tmp_path / "elsewhere", *(row["published"] for row in csv.DictReader(file))) == []


def test_ids_and_a_variable_are_passed_on_when_that_is_asked_for(plain_cli, results):
    asked = ("publish", "latest", "--keep-ids", "--keep-variable")
    assert "Did you mean 'LICENCE_KEY'?" in plain_cli(*asked, "LICENSE_KEY", "--out", "out", code=1).stderr
    said = plain_cli.json(*asked, "LICENCE_KEY", "--out", "out")
    assert "The name and value of the variable LICENCE_KEY" in said["passed_on"]
    found = {text for _, text in found_in(plain_cli.folder / "out", *PRIVATE, "What is PRIVATE", "PRIVATE words")}
    assert found == set(PRIVATE) - {"PRIVATE-broken"}
    assert publication_problems(plain_cli.folder / "out") == []


def test_an_altered_figure_of_a_rewritten_run_does_not_verify(out):
    with edited(next(out.glob("results/*/summary.json"))) as summary:
        summary["cells"][0]["metrics"]["accuracy"]["value"] = 0.99
    reseal(out)
    assert "accuracy.value is 0.99" in publication_problems(out)[0]


def records_in(annotation, found):
    if isinstance(annotation, type) and issubclass(annotation, Model) and annotation.__name__ not in found:
        found[annotation.__name__] = set(annotation.model_fields)
        for name, field in annotation.model_fields.items():
            if withholding.rules_of(annotation.__name__).get(name) != "renewed":
                records_in(field.annotation, found)
    for each in get_args(annotation):
        records_in(each, found)
    return found


def test_every_field_of_what_is_published_is_listed():
    """Decide whether a new field may leave, and under which rule, in data/published.yaml."""
    roots = JobRecord | RequestRecord | SampleRecord | ProfileRecord | Grid | ComparisonRecord | ComparisonResults
    roots |= EnergyReading
    fields = records_in(roots, {"scores": set(SCHEMAS["scores"].names)})
    assert {kind: set(withholding.rules_of(kind)) for kind in withholding.allowed()["fields"]} == fields
    for kind in records_in(SampleRecord | EnergyReading | ProfileRecord, {}):
        assert set(withholding.rules_of(kind).values()) == {"kept"}


def test_a_file_a_field_and_a_workload_that_are_not_listed_stay_behind(store, tmp_path, monkeypatch):
    raw = scripted_job(planned("smoke", rows=2), lambda ask: "Paris", store.raw("a"))
    (raw.folder / "photo.txt").write_text("PRIVATE")
    with edited(raw.folder / "job.json") as job:
        job["missing_sensors"]["skin_c"] = "PRIVATE"
    store.seal(raw.folder)
    results = reported(store).parent
    monkeypatch.delitem(withholding.rules_of("JobRecord"), "missing_sensors")
    monkeypatch.setitem(withholding.allowed(), "own_ids", [])
    build_publication(results, tmp_path / "out", None)
    assert found_in(tmp_path / "out", "PRIVATE") == []
    assert [row.id[:4] for row in RawJob(next(tmp_path.glob("out/raw/*"))).job.spec.workloads[0].rows] == ["row-"] * 2


def test_a_private_jobs_log_errors_and_engine_texts_stay_behind(store, tmp_path):
    (tmp_path / "own.csv").write_text("prompt,answer\nOne?,1\nTwo?,2\n")
    raw = scripted_job(
        planned(str(tmp_path / "own.csv")), lambda ask: None if "One" in str(ask) else "2", store.raw("a")
    )
    (raw.folder / "server.log").write_text("PRIVATE")
    lines = [json.loads(line) for line in (raw.folder / "requests.jsonl").read_text().splitlines()]
    for line in lines:
        line |= {"engine_stats": {"echo": "PRIVATE", "run": {"texts": ["PRIVATE"], "ms": 7}}}
        line |= {"error": "PRIVATE"} if "error" in line else {}
    (raw.folder / "requests.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    store.seal(raw.folder)
    build_publication(reported(store).parent, tmp_path / "out", None)
    assert found_in(tmp_path / "out", "PRIVATE") == []
    assert found_in(tmp_path / "out", '"ms":7')


def test_withholding_that_would_change_a_figure_is_refused(results, tmp_path, monkeypatch):
    monkeypatch.setitem(withholding.rules_of("Load"), "baseline_rss_kib", "nothing")
    monkeypatch.setattr(withholding.Withholder, "_nothing", lambda *_: None, raising=False)
    with pytest.raises(ExecubenchError, match="would change the figures of classify"):
        build_publication(results, tmp_path / "out", None)


@pytest.mark.parametrize(
    ("known", "label", "after"),
    [
        (
            {"KEY": {"a, PRIVATE", "a"}},
            "builtin, KEY=a, PRIVATE, Xnnpack.cache=1, 2 threads",
            ", Xnnpack.cache=1, 2 threads",
        ),
        ({"KEY": {"PRIVATE"}, "B": {"PRIVATE"}}, "KEY=PRIVATE, B=PRIVATE, 2 threads", ", 2 threads"),
        ({}, "llama_main, KEY=a, PRIVATE, 2 threads", ""),
    ],
)
def test_a_variable_in_an_arms_label_is_replaced_whole(known, label, after):
    public = withholding.Withholder(variables=known).public_fields(
        "ComparisonResults", {"a": label}, withholding.Privacy()
    )
    assert "PRIVATE" not in public["a"]
    assert public["a"].rpartition("=withheld-")[2][12:] == after


WORDS = st.lists(st.sampled_from(["a", "b", "Cc", "dd", "猫"]), min_size=1, max_size=12).map(" ".join)


@given(st.lists(WORDS, max_size=5), WORDS)
def test_a_reply_quotes_a_prompt_if_it_has_all_of_it_or_eight_words_in_a_row(prompts, reply):
    runs = [words[at : at + 8] for words in map(str.split, prompts) for at in range(max(len(words) - 7, 1))]
    assert withholding.Quotes(prompts).found_in(reply.upper()) == any(
        f" {' '.join(run)} " in f" {reply} " for run in runs
    )


def test_a_prompt_with_no_word_is_found_too():
    quotes = withholding.Quotes(["?! 🙂", "", "Hello there"])
    assert (quotes.found_in("You said ?!🙂."), quotes.found_in("Hello? 🙂")) == (True, False)


def test_the_work_for_one_reply_does_not_grow_with_the_prompts():
    class Counted(str):
        __slots__ = ()

        def __contains__(self, other):
            searched.append(other)
            return super().__contains__(other)

    searched = []
    quotes = withholding.Quotes([f"What is {number} squared?" for number in range(1000)])
    assert not quotes.found_in(Counted("I can't say."))
    assert searched == []
