import csv
import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

from execubench.common.hashing import sha256_file
from execubench.errors import EvidenceError, GateError
from execubench.publish.build import build_publication
from execubench.store.opening import LocalStore
from tests.support import SMALL, TINY, cell_of
from tests.support.alterations import found_in, publication_problems, reseal
from tests.support.records import reported
from tests.support.scripted_engine import planned, scripted_job
from tests.support.scripted_farm import campaign_for, carry_out


def everything_in(folder):
    """As text, with Parquet unpacked and JSON's escapes undone."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    texts = [str(pq.read_table(p).to_pylist()) if p.suffix == ".parquet" else p.read_text() for p in files]
    return "\n".join(texts).replace("\\n", " ").replace("\\", "")


def words_in_a_row(text, count=6):
    words = text.split()
    return [" ".join(words[start : start + count]) for start in range(max(len(words) - count, 0) + 1)]


def test_a_published_multi_if_run_verifies_and_holds_none_of_its_prompts(cli, third_party_data, tmp_path):
    data = ("--data-dir", third_party_data / "datasets")
    plan = {"models": [str(TINY)], "workloads": [{"name": "multi-if", "rows": 3, "max_tokens": 8}, "smoke"]}
    (cli.folder / "plan.yaml").write_text(json.dumps(plan))
    outcome = cli.json("run", "plan.yaml", "--threads", "1", *data)
    published = cli.json("publish", "latest", "--out", "out", *data)
    assert [job_id.split("-")[1:3] for job_id in published["withheld"]] == [["multi", "if"]]
    assert published["uploaded"] is None

    requests = map(json.loads, Path(outcome["jobs"][0]["raw"], "requests.jsonl").read_text().splitlines())
    prompts = [request["messages"][-1]["content"] for request in requests if request["phase"] == "measure"]
    pieces = [piece for prompt in prompts for piece in words_in_a_row(prompt)]
    stored = everything_in(cli.store)
    public = everything_in(cli.folder / "out")
    assert len(prompts) >= 6
    assert sum(piece in stored for piece in pieces) > 0.8 * len(pieces)
    assert [piece for piece in pieces if piece in public] == []
    assert "capital of France" in public

    shutil.rmtree(cli.store)
    cli("verify", (cli.folder / "out").rename(tmp_path / "moved"))


@pytest.fixture
def published(finished, tmp_path):
    build_publication(Path(finished["results"]), tmp_path / "out", None)
    return tmp_path / "out"


def test_the_folder_is_a_dataset_whose_files_are_tied_to_their_sealed_sources(published, cli):
    front = yaml.safe_load((published / "README.md").read_text().split("---")[1])
    rows = {each["config_name"]: pq.read_table(published / each["data_files"]).num_rows for each in front["configs"]}
    assert rows.keys() == {"cells", "requests", "scores"}
    assert rows["requests"] == 10 + 24
    copied = [each for each in json.loads((published / "publication.json").read_text())["files"] if each["source"]]
    assert len(copied) > 10
    assert all(each["source_sha256"] == sha256_file(cli.store / each["source"]) for each in copied)
    assert "decode_tps" in cli("trace", "latest", "p32", "decode_tps", "--store", published).stdout


@pytest.mark.parametrize("pattern", ["raw/*/requests.jsonl", "data/cells.parquet", "report.html", "README.md"])
def test_a_changed_file_is_named(published, pattern):
    assert publication_problems(published) == []
    (file := min(published.glob(pattern))).write_bytes(file.read_bytes() + b" ")
    assert publication_problems(published) == [f"{file}: is missing, or was changed after publishing"]


def test_a_users_own_rows_are_withheld_and_so_is_a_reply_that_quotes_them(store, tmp_path):
    with (tmp_path / "own.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["prompt", "answer"], ["Name our next product", "Zephyrine"], ["And ours?", "Quux"]]
        )
    replies = iter(["You said: name OUR next product.", "I don't know."])
    store.seal(scripted_job(planned(str(tmp_path / "own.csv")), lambda ask: next(replies), store.raw("a")).folder)
    build_publication(reported(store).parent, tmp_path / "out", None)
    public = everything_in(tmp_path / "out").casefold()
    assert [text for text in ("next product", "and ours", "zephyrine", "quux") if text in public] == []
    assert "i don't know." in public


@pytest.mark.usefixtures("prefect_here")
def test_a_rehearsal_is_refused(farm, store, tmp_path):
    assert carry_out(campaign_for(farm.site, store)) == []
    with pytest.raises(GateError, match="stand-in or a rehearsal"):
        build_publication(reported(store).parent, tmp_path / "out", None)
    assert not (tmp_path / "out").exists()


def test_an_identifier_stops_it(store, tmp_path):
    raw = scripted_job(planned("smoke", rows=1), lambda ask: "Paris", store.raw("a"))
    (raw.folder / "server.log").write_text("[ro.serialno]: [R5CX20ABCDE]\n")
    store.seal(raw.folder)
    with pytest.raises(EvidenceError, match=r"server\.log") as refusal:
        build_publication(reported(LocalStore(store.root)).parent, tmp_path / "out", None)
    assert "R5CX20ABCDE" not in str(refusal.value)
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


def test_a_failed_upload_leaves_the_folder_whole(cli, finished):
    said = cli("publish", "latest", "--out", "out", "--upload", "lab/results", code=1).stderr
    assert "The folder is whole" in said
    assert publication_problems(cli.folder / "out") == []


@pytest.mark.parametrize("name", ["cells", "requests", "scores"])
def test_a_changed_table_is_found_even_under_a_new_hash(published, name):
    file = published / f"data/{name}.parquet"
    pq.write_table(pq.read_table(file).slice(1), file)
    reseal(published)
    assert publication_problems(published)[0].startswith(f"{file}: the table has the length")


def test_a_quotation_is_found_in_a_script_without_spaces(store, tmp_path):
    prompt = "请说明我们明年春天将要发布的新产品叫什么名字以及它的价格"
    (tmp_path / "own.csv").write_text(f"prompt,answer\n{prompt},x\n", encoding="utf-8")
    store.seal(scripted_job(planned(str(tmp_path / "own.csv")), lambda ask: prompt[2:20], store.raw("a")).folder)
    build_publication(reported(store).parent, tmp_path / "out", None)
    assert prompt[4:12] not in everything_in(tmp_path / "out")
    assert sha256_file(next(tmp_path.glob("out/raw/*/requests.jsonl"))) in (tmp_path / "out/report.html").read_text()


def test_a_users_file_goes_by_its_name_here_and_by_its_hash_in_public(cli):
    (cli.folder / "secret quiz.csv").write_text(
        "prompt,answer,category\nSay hello.,Hello,greetings\nSay hello!,Oslo,places\n"
    )
    arguments = ["run", "--model", TINY, "--workload", "secret quiz.csv", "--threads", 1]
    shown = cli(*arguments).stdout
    outcome = cli.json(*arguments)
    assert "secret quiz.csv" in shown
    assert "contains:greetings" in shown
    assert list(outcome["files"].values()) == ["secret quiz.csv"]
    assert "secret quiz.csv" in Path(outcome["results"], "report.html").read_text()
    assert cell_of(outcome, "file")["metrics"]["contains:greetings"]["value"] == 1
    build_publication(Path(outcome["results"]), cli.folder / "public", None)
    assert not [
        file for file in (cli.folder / "public").rglob("*.*") if file.is_file() and b"secret quiz" in file.read_bytes()
    ]


def test_a_comparison_is_published_without_the_values_of_its_variables(cli):
    arms = ("--a", "threads=1", "--b", "threads=1,env.LICENCE_KEY=hunter2-PRIVATE")
    cli("compare", "run", *arms, "--model", SMALL, "--margin", "90%", "--looks", 4, code=None)
    (stored,) = cli.store.glob("comparisons/*")
    published = cli.json("publish", "latest", "--out", "out")
    assert found_in(cli.store, "hunter2")
    assert (
        found_in(cli.folder / "out", "hunter2", stored.name.split("-")[-3], sha256_file(stored / "manifest.json")) == []
    )
    assert "hunter2-PRIVATE" in Path(published["originals"]).read_text()
    ours, theirs = (
        json.loads(next(each.glob("results/*/compare.json")).read_text()) for each in (cli.store, cli.folder / "out")
    )
    assert re.fullmatch("LICENCE_KEY=withheld-[0-9a-f]{12}, 1 thread", theirs["b"])
    assert theirs["models"][0]["gates"] == ours["models"][0]["gates"]
    shutil.rmtree(cli.store)
    cli("verify", "out")
    cli("trace", "out", theirs["models"][0]["model"], "time")
