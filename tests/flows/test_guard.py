"""The guard through the command line: what is broken or unchecked never exits 0, and what is sound does."""

import json
import random
import shutil

import numpy as np
import pytest

from execubench.compare.gates import conclusion_of
from execubench.compare.rows import judged_again
from execubench.errors import EvidenceError
from execubench.pte.program import read_program
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import seal
from execubench.verification.results import read_results
from tests.support import FIXTURES, PROGRAMS, SMALL, TINY, VULKAN, WHISPER, copy_of_tiny, recordings
from tests.support.other_models import that_does_not_load, with_other_weights

CASES = FIXTURES / "cases/compare"
CONVOLUTION = PROGRAMS / "convolution.pte"
CLASSIFIER = PROGRAMS / "classifier.pte"
# Other tests share the processor, so time is left out of it where it is not what is tested.
UNTIMED = ("--looks", 4, "--executions", 2, "--threads", 1, "--skip-gate", "time,prefill,decode")


def first_line(cli, *arguments, code):
    return cli(*arguments, code=code).stdout.splitlines()[0].replace("\\", "")


def gates_of(row):
    return {gate["name"]: gate["verdict"] for gate in row["gates"]}


def classifying(folder):
    return "--workload", "classify", "--data-dir", CASES / folder


@pytest.mark.parametrize(
    ("a", "b", "data", "cause"),
    [
        (CLASSIFIER, "classifier-negated.pte", classifying("labelled"), "accuracy (classify all 100.0% → 0.0%"),
        ("clf_good.pte", "clf_broken.pte", classifying("clf_data"), "accuracy (classify all 100.0% → 0.0%"),
        ("clf_good.pte", "clf_broken.pte", (), "outputs (output0: cosine -1.0"),
        pytest.param("net.pte", "net-zero.pte", (), "outputs (output0: cosine 0.1", marks=pytest.mark.integration),
        ("big-ok.pte", "big-nan.pte", ("--looks", 4), "outputs (B gives NaN"),
    ],
)
def test_a_broken_tensor_model_regresses(cli, a, b, data, cause):
    said = first_line(cli, "compare", "run", "--a", CASES / a, "--b", CASES / b, *data, code=3)
    assert said.startswith("Regressed: ")
    assert cause in said
    cli("verify", "latest")


def test_an_llm_with_no_template_regresses_on_the_passages(cli):
    templates = ("chat_template.jinja", "tokenizer_config.json")
    a = copy_of_tiny(cli.folder / "a", leave_out=templates)
    b = copy_of_tiny(cli.folder / "b", change=with_other_weights, leave_out=templates)
    said = first_line(cli, "compare", "run", "--a", a, "--b", b, code=3)
    assert "outputs (perplexity" in said
    assert "Not checked: tiny on host: accuracy (smoke did not run. The model has no chat template" in said
    cli("verify", "latest")
    cli("publish", "latest", "--out", "public")
    cli("verify", "public")


def test_a_net_loss_on_smoke_is_no_pass_unless_it_is_waived(cli):
    b = copy_of_tiny(cli.folder / "b")
    shutil.copy(CASES / "degraded-template.jinja", b.with_name("chat_template.jinja"))
    arguments = ("compare", "run", "--a", TINY, "--b", b, *UNTIMED)
    said = first_line(cli, *arguments, code=4)
    assert said.startswith("Undecided: tiny on host: accuracy (smoke all 80.0% → 55.0%")
    assert "Score a workload with more rows" in said
    waived = first_line(cli, *arguments, "--skip-gate", "Accuracy", code=0)
    assert waived.startswith("Nothing regressed. Skipped: ")
    assert "accuracy (undecided)" in waived


def test_a_limit_on_a_dataset_that_cannot_be_had_is_missed(cli):
    work = ("--workload", "smoke", "--workload", "gsm8k", "--rows", 20)
    said = first_line(cli, "run", "--model", TINY, *work, "--min-score", "70%", "--enforce-limits", code=3)
    assert said.startswith("Failed: tiny on host misses the limit on gsm8k, which was not measured: ")


def test_skipped_rows_meet_no_limit(cli, cases):
    short = copy_of_tiny(cli.folder, "short", lambda _: (CASES / "tiny-short-window.pte").read_bytes())
    work = ("--workload", cases / "questions/short-and-long.csv", "--min-score", "90%", "--enforce-limits")
    said = first_line(cli, "run", "--model", short, *work, code=3)
    assert "with the rows that it did not run counted as wrong" in said


@pytest.mark.parametrize(
    ("file", "data"),
    [
        (TINY, ()),
        (CLASSIFIER, classifying("labelled")),
        (CASES / "clf_good.pte", classifying("clf_data")),
        *((CASES / name, ()) for name in ("net.pte", "net-zero.pte", "net-nan.pte", "big-ok.pte", "big-nan.pte")),
    ],
    ids=lambda each: getattr(each, "stem", ""),
)
def test_a_file_against_itself_passes(cli, file, data):
    """The benchmark `honest_changes` does this with the default margin of time, which needs an idle machine."""
    wide = ("--margin", "90%", "--threads", 1)
    assert first_line(cli, "compare", "run", "--a", file, "--b", file, *data, *wide, code=0) == "Nothing regressed."


def llm_pair(folder):
    questions = folder / "questions.csv"
    questions.write_text("prompt,answer\nWhat is the capital of France?,Paris\n")
    a, b = (copy_of_tiny(folder / side) for side in "ab")
    return ["--a", a, "--b", b, "--workload", "smoke", "--workload", questions, "--rows", 3, "--steps", 16]


def classifier_pair(folder):
    shutil.copytree(CASES / "labelled", folder / "data")
    a, b = (shutil.copy(CLASSIFIER, folder / f"{side}.pte") for side in "ab")
    return ["--a", a, "--b", b, "--workload", "classify", "--data-dir", folder / "data"]


def nearly_equal_pair(folder):
    data = bytearray(CONVOLUTION.read_bytes())
    for weights in read_program(CONVOLUTION).named_data.values():
        data[weights.start + 1] ^= 4  # A ten-thousandth of its first float.
    (folder / "b.pte").write_bytes(data)
    return ["--a", CONVOLUTION, "--b", folder / "b.pte"]


def without(*patterns):
    def take_away(folder):
        found = [path for pattern in patterns for path in folder.glob(pattern)]
        assert found
        for path in found:
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    return take_away


@pytest.mark.parametrize(
    ("pair", "take_away"),
    [
        (llm_pair, without("?/chat_template.jinja", "?/tokenizer_config.json")),
        (llm_pair, without("a/chat_template.jinja", "a/tokenizer_config.json")),
        (llm_pair, without("?/tokenizer.json")),
        (llm_pair, without("questions.csv")),
        (classifier_pair, without("data/classify")),
        (classifier_pair, without("data/classify/*/*")),
    ],
    ids=["templates", "template of A", "tokenizers", "questions", "data", "rows"],
)
def test_nothing_passes_without_a_file_that_a_gate_needs(cli, pair, take_away):
    arguments = pair(cli.folder)
    take_away(cli.folder)
    done = cli("compare", "run", *arguments, *UNTIMED, code=None)
    assert done.returncode in (1, 4)
    assert "Nothing regressed" not in done.stdout


@pytest.mark.parametrize("pair", [llm_pair, classifier_pair, nearly_equal_pair])
def test_nothing_passes_without_a_job_or_an_output(cli, pair):
    """Each folder is sealed again, as if the harness had never written what is taken away."""
    found = cli.json("compare", "run", *pair(cli.folder), *UNTIMED, code=0)
    whole = cli.store / found["models"][0]["folder"]
    stated = read_results(cli.store / "results" / found["run_id"])
    chance = random.Random(26)
    jobs = [each for each in whole.glob("*/") if not each.name[0].isdecimal()]
    assert len(jobs) >= 2

    def exit_code_without(job, take_away):
        store = LocalStore(shutil.copytree(cli.store, cli.folder / f"copy-{chance.random()}"))
        folder = store.root / job.relative_to(cli.store)
        take_away(folder)
        for each in filter(lambda each: each.exists(), (folder, folder.parent)):
            (each / "manifest.json").unlink()
            seal(each)
        try:
            return conclusion_of(judged_again(stated, store, None)).exit_code
        except EvidenceError as error:
            return error.exit_code

    def stop_early(folder):
        job = json.loads((folder / "job.json").read_text())
        lines = (folder / "requests.jsonl").read_text().splitlines(keepends=True)
        lost = chance.randint(1, job["rows_finished"])
        (folder / "requests.jsonl").write_text("".join(lines[:-lost]))
        closing = {"rows_finished": job["rows_finished"] - lost, "state": "failed", "failure": "The runner died."}
        (folder / "job.json").write_text(json.dumps(job | closing))

    assert exit_code_without(jobs[0], lambda folder: None) == 0
    for job in sorted(jobs):
        assert exit_code_without(job, shutil.rmtree) == 4, job.name
        assert exit_code_without(job, stop_early) == (3 if job.name.endswith("b") else 4), job.name
    # Outputs that are identical are known to be so by their hashes.
    differ = found["models"][0]["outputs"]["state"] != "identical"
    for job in sorted(each for each in jobs if list(each.glob("outputs/*")) and (differ or "quality" in each.name)):
        assert exit_code_without(job, lambda folder: chance.choice(sorted(folder.glob("outputs/*"))).unlink()) != 0


def test_a_baseline_that_runs_nothing_is_no_pass(cli):
    broken = copy_of_tiny(cli.folder / "a", change=that_does_not_load)
    said = first_line(cli, "compare", "run", "--a", broken, "--b", TINY, "--looks", 4, code=4)
    assert said.startswith("Not checked: tiny on host: time (Fails in A only")


def test_no_minutes_are_booked_for_a_comparison_that_could_not_pass(cli):
    model = copy_of_tiny(cli.folder / "a", leave_out=("chat_template.jinja", "tokenizer_config.json"))
    paid = ("--device", "farm:pixel-10", "--rehearse-on", "host", "--max-device-minutes", 500)
    said = first_line(cli, "compare", "run", "--a", model, "--b", model, *paid, code=1)
    assert "no minutes were booked" in said
    assert not list(cli.store.glob("comparisons/*"))


@pytest.mark.parametrize(
    "export", [TINY, FIXTURES / "cases/exports/export_llm_no_kv/llama_nokv.pte"], ids=["cache", "none"]
)
def test_short_turns_give_the_reply_and_the_positions_of_a_whole_request(cli, export):
    def launch(*flags):
        shape = ("--prompt-tokens", 32, "--steps", 18, "--workload", "speed")
        (row,) = cli.json("compare", "run", "--a", export, "--b", export, *UNTIMED, *shape, *flags, code=0)["models"]
        assert set(row["stages"]) == {"prefill", "decode"}
        requests = RawJob(next((cli.store / row["folder"]).glob("000-*"))).requests
        return [each for each in requests if each.phase == "measure"]

    whole = launch("--turn-steps", 18)[0]
    prefill, *decode, last = launch("--turn-steps", 8)
    assert [(each.prompt_tokens, each.sampled_tokens) for each in (prefill, *decode, last)] == [
        (32, 1),
        (33, 6),
        (39, 6),
        (45, 6),
        (32, 1),
    ]
    assert "".join(each.reply for each in (prefill, *decode)).replace("\ufffd", "") == whole.reply.replace("\ufffd", "")


def test_a_zoo_gives_each_model_its_own_inputs_method_and_workloads(cli, cases):
    zoo = cli.folder / "zoo"
    recordings(zoo / "sounds/transcribe")
    shutil.copytree(CASES / "labelled", zoo / "labelled")
    shutil.copy(CLASSIFIER, zoo)
    np.save(zoo / "ids.npy", np.arange(12)[None])
    np.save(zoo / "mask.npy", np.ones((1, 12), np.int64))
    models = [
        {"model": "classifier.pte", "workloads": ["classify"], "data_dir": "labelled"},
        {"model": str(cases / "tensors/embedder.pte"), "inputs": ["ids.npy", "mask.npy"]},
        {"model": str(WHISPER), "method": "encoder", "workloads": ["transcribe"], "data_dir": "sounds"},
        {"model": str(TINY), "workloads": [{"name": "smoke", "rows": 4}]},
        str(VULKAN),
    ]
    plan = {"a": "threads=1", "b": {"threads": 1, "env": {"Unused": "1"}}, "models": models, "steps": 16}
    (zoo / "plan.yaml").write_text(json.dumps(plan))
    arguments = ("compare", "run", "--plan", zoo / "plan.yaml", *UNTIMED)
    found = cli.json(*arguments, code=1)

    rows = {row["model"]: row for row in found["models"]}
    scores = {name: [(each["workload"], each["change"]["n"]) for each in row["accuracy"]] for name, row in rows.items()}
    assert scores["classifier"] == [("classify", 40)]
    assert scores["tiny"] == [("smoke", 4)]
    assert [name for name, _ in scores["whisper"]] == ["transcribe"]
    assert (scores["embedder"], rows["embedder"]["a"]["tensors"]["seeded"]) == ([], False)
    assert {gates_of(row).get("outputs") for row in rows.values()} == {"unchanged", None}
    assert found["headline"].startswith("No result: vulkan: ")
    cli("verify", "latest")

    table = cli(*arguments, "--format", "table", code=1)
    assert "Report: " in table.stderr
    assert len(table.stdout.splitlines()) == 2 + 2 + len(models) + 2
    assert cli("compare", "run", "--plan", zoo / "plan.yaml", "--model", SMALL, *UNTIMED, code=0)


def test_a_published_baseline_gates_a_classifier(cli):
    plan = "models: [clf.pte]\nworkloads: [{name: tensor, replicates: 5, rows: 2}, classify]\nthreads: 1\n"
    (cli.folder / "guard.yaml").write_text(plan)

    def run(file, *flags):
        shutil.copy(CASES / file, cli.folder / "clf.pte")
        return cli.json("run", "guard.yaml", "--data-dir", CASES / "clf_data", *flags)["results"]

    stored = run("clf_good.pte")
    cli("publish", stored, "--out", "baseline")
    broken = run("clf_broken.pte")
    for baseline in (stored, "baseline"):
        said = first_line(cli, "compare", "results", baseline, broken, code=3)
        assert "accuracy (classify all 100.0% → 0.0% on 40 rows" in said
    shutil.rmtree(cli.store)
    run("clf_good.pte")
    cli("compare", "results", "baseline", "latest", "--skip-gate", "time", "--out", "out", code=0)
    cli("verify", "out")
