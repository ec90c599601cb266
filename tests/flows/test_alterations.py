"""Results that are altered and sealed again do not verify."""

import csv
import json
import random
import re
import shutil
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from execubench.analysis import rebuild
from execubench.analysis.cells import write_csv, write_parquet
from execubench.analysis.validate import source_problems
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError
from execubench.publish.build import build_publication
from execubench.publish.checking import publication_problems
from execubench.schemas.summary import Summary
from execubench.store.opening import LocalStore
from execubench.verification.results import results_problems, verify_results
from tests.support import ROOT, SMALL, Cli, cell_of
from tests.support.alterations import alterations, edited, reseal

OTHER_CODE = "f" * 64


def underivable(file):
    """Return the fields that the manual lists for a file."""
    rows = re.findall(rf"(?m)^\| `{re.escape(file)}` \| (.+?) \|", (ROOT / "docs/evidence.md").read_text())
    return {name for row in rows for name in re.findall("`(.+?)`", row)}


def unnoticed(file, folder, problems_of):
    """Alter each field in turn, and return those that pass and that the manual does not list."""
    original = file.read_text()
    listed = underivable(file.name)
    passed = []
    for name, how, altered in alterations(json.loads(original), random.Random(7)):
        if any(name == each or name.startswith(f"{each}.") for each in listed):
            continue
        file.write_text(json.dumps(altered))
        if file.name != "publication.json":
            reseal(folder)
        try:
            if not problems_of(folder):
                passed.append(f"{how} {name}")
        except ExecubenchError as error:
            assert "Upgrade" in str(error), name
    file.write_text(original)
    reseal(folder)
    assert problems_of(folder) == []
    return passed


def as_if_other_code_drew_it(record):
    """Pages are then only hashed, so they can't be what gives an alteration away."""
    with edited(record) as stated:
        stated["pages_sha256"] = OTHER_CODE
    reseal(record.parent)


@pytest.fixture
def tables_made_once(monkeypatch, tmp_path):
    """No raw file changes in these tests, and reading them is most of the time of `verify`."""

    def make_tables(store, job_id, tables, data_dir, thresholds):
        if not (tmp_path / "tables" / job_id).exists():
            rebuild.make_tables(store, job_id, (tmp_path / "tables").joinpath, data_dir, thresholds)
        shutil.copytree(tmp_path / "tables" / job_id, tables(job_id))

    for module in ("verification.runs", "publish.checking"):
        monkeypatch.setattr(f"execubench.{module}.make_tables", make_tables)
    problems_of = cache(lambda root, source: source_problems(LocalStore(root), source))
    monkeypatch.setattr(
        "execubench.verification.runs.source_problems", lambda store, each: problems_of(store.root, each)
    )


@pytest.fixture
def results(finished):
    return Path(finished["results"])


@pytest.fixture
def published(results, tmp_path):
    build_publication(results, tmp_path / "out", None)
    return tmp_path / "out"


@pytest.fixture(scope="module")
def _comparison(tmp_path_factory, prefect_api):
    cli = Cli(tmp_path_factory.mktemp("comparison"), prefect_api.url)
    arms = ("--a", "threads=1", "--b", "threads=2", "--model", SMALL)
    cli("compare", "run", *arms, "--margin", "90%", "--looks", 4, code=None)
    return cli.store


@pytest.fixture
def compared(_comparison, tmp_path):
    (folder,) = shutil.copytree(_comparison, tmp_path / "compared").glob("results/*")
    return folder


@pytest.mark.usefixtures("tables_made_once")
@pytest.mark.parametrize("name", ["summary.json", "grid.json"])
def test_every_field_of_a_run_is_derived_or_listed(results, name):
    as_if_other_code_drew_it(results / "summary.json")
    assert unnoticed(results / name, results, results_problems) == []


def test_every_field_of_a_comparison_is_derived_or_listed(compared):
    as_if_other_code_drew_it(compared / "compare.json")
    assert unnoticed(compared / "compare.json", compared, results_problems) == []


@pytest.mark.usefixtures("tables_made_once")
def test_every_field_of_a_published_folder_is_derived_or_listed(published):
    as_if_other_code_drew_it(published / "publication.json")
    assert unnoticed(published / "publication.json", published, publication_problems) == []


@pytest.mark.usefixtures("tables_made_once")
@pytest.mark.parametrize("name", ["cells", "requests", "scores"])
def test_a_published_table_can_lose_or_gain_no_column(published, name):
    table = pq.read_table(file := published / f"data/{name}.parquet")
    dropped = [table.drop_columns(column) for column in random.Random(7).sample(table.column_names, 4)]
    for altered in (*dropped, table.append_column("added", pa.nulls(len(table)))):
        pq.write_table(altered, file)
        reseal(published)
        assert publication_problems(published) == [f"{file}: does not follow from the raw files"]


@pytest.mark.usefixtures("tables_made_once")
def test_no_column_of_the_cells_can_be_changed(results):
    with (results / "cells.csv").open(newline="") as file:
        header, first, *rest = csv.reader(file)
    for column in range(len(header)):
        with (results / "cells.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, [*first[:column], "7", *first[column + 1 :]], *rest])
        reseal(results)
        assert "cells.csv" in results_problems(results)[0]


@pytest.mark.parametrize("label", ["device", "executorch", "model"])
def test_results_can_not_be_relabelled(cli, results, label):
    with edited(results / "grid.json") as grid, edited(results / "summary.json") as summary:
        for each in (*grid["jobs"], *grid["gaps"], *summary["cells"], *summary["models"]):
            if label in each:
                each[label] = {"device": "pixel-10", "executorch": "1.6.0", "model": "Llama-3.2-3B"}[label]
    write_csv(results / "cells.csv", Summary.model_validate(summary))
    write_parquet(results / "cells.parquet", Summary.model_validate(summary))
    as_if_other_code_drew_it(results / "summary.json")
    assert ("tiny" if label == "model" else "its record has") in cli("verify", results, code=2).stderr
    cli("publish", results, "--out", "out", code=2)


def without_evidence(stated):
    stated["models"][0].update(folder=None, verdict="faster")


def swapped(stated):
    stated.update(a=stated["b"], b=stated["a"])


@pytest.mark.parametrize("alter", [without_evidence, swapped, lambda stated: stated.update(margin=0.5)])
def test_a_verdict_can_not_be_invented(compared, alter):
    with edited(compared / "compare.json") as stated:
        alter(stated)
    as_if_other_code_drew_it(compared / "compare.json")
    assert "compare.json" in results_problems(compared)[0]


def test_a_page_that_says_something_else_is_found(results, published, compared):
    for folder, name in ((results, "report.html"), (published, "README.md"), (compared, "compare.md")):
        text = (folder / name).read_text()
        (folder / name).write_text(text.replace("80.0%", "99.0%") if "80.0%" in text else "B is faster.")
        reseal(folder)
        found = publication_problems(folder) if folder == published else results_problems(folder)
        assert found == [f"{folder / name}: is not what the results give when it is drawn again"]


def test_pages_of_other_code_are_said_to_be_only_hashed(results):
    assert any("report.html" in each for each in verify_results(results).derived)
    as_if_other_code_drew_it(results / "summary.json")
    found = verify_results(results)
    assert not any("report.html" in each for each in found.derived)
    assert any("report.html" in each for each in found.only_hashed)


@pytest.mark.parametrize("claim", [{"analysis_sha256": "0" * 64}, {"execubench": "0.1.0"}])
def test_naming_another_version_excuses_nothing(results, claim):
    with edited(results / "summary.json") as summary:
        summary.update(claim, pages_sha256=OTHER_CODE)
        for cell in summary["cells"]:
            cell.update(flags={}, caveats=[])
            for estimate in cell["metrics"].values():
                del estimate["interval"]
    reseal(results)
    assert results_problems(results)


def test_an_altered_table_does_not_reach_a_report(cli, finished):
    cli("report")
    tables = cli.store / "tables" / finished["jobs"][1]["job_id"]
    before = sha256_file(tables / "scores.parquet")
    scores = pq.read_table(tables / "scores.parquet")
    pq.write_table(
        scores.set_column(scores.schema.get_field_index("hits"), "hits", scores["of"].cast(scores["hits"].type)),
        tables / "scores.parquet",
    )
    stamp = (tables / "grade.stamp").read_text()
    (tables / "grade.stamp").write_text(stamp.replace(before, sha256_file(tables / "scores.parquet")))
    assert cell_of(cli.json("report"), "smoke")["metrics"]["accuracy"]["value"] == 0.8


def test_latest_is_the_newest_run_by_its_own_record(cli, results):
    newest = Path(cli.json("report")["results"])
    shutil.copytree(results, results.with_name("baseline"))
    assert cli.json("verify", "latest")["results"] == str(newest)
    assert cli.json("verify", "baseline")["verified"]
    (newest / "summary.json").unlink()
    assert "is the newest run, and has lost its results" in cli("verify", "latest", code=2).stderr


def test_a_copied_job_is_left_out(cli, finished):
    raw = Path(finished["jobs"][1]["raw"])
    shutil.copytree(raw, raw.with_name(f"{raw.name} copy"))
    done = cli("report", "--json")
    assert "is a copy of a job" in done.stderr
    assert cell_of(json.loads(done.stdout), "smoke")["jobs"] == cell_of(finished, "smoke")["jobs"]


def test_a_closed_pipe_does_not_change_the_exit_code(cli, results):
    for code in (0, 2):
        with cli.start("verify", results, "--json", forked=False) as process:
            process.stdout.close()
            assert process.wait(120) == code
        (results / "cells.csv").write_text("")


def test_a_comparison_is_traced_reported_and_published_like_a_run(cli, compared, tab):
    store = ("--store", compared.parents[1])
    (row,) = json.loads((compared / "compare.json").read_text())["models"]
    traced = cli.json("trace", "latest", row["model"], "time", *store)
    ratios = [pair["b_ms"] / pair["a_ms"] for pair in traced["pairs"]]
    assert geometric_mean(ratios) == pytest.approx(traced["value"]) == row["ratio"]["value"]

    again = Path(cli.json("report", *store)["results"])
    assert again != compared
    assert json.loads((again / "compare.json").read_text())["models"] == [row]
    assert "](compare.svg)" in (again / "compare.md").read_text()
    assert "prefers-color-scheme: dark" in (again / "compare.svg").read_text()

    cli("publish", "latest", "--out", "out", *store)
    shutil.rmtree(compared.parents[1])
    cli("verify", "out")
    assert "pair 4: a_ms=" in cli("trace", "out", row["model"], "time").stdout
    tab.page.goto((cli.folder / "out/report.html").as_uri())
    assert tab.page.get_by_role("img").evaluate("image => image.naturalWidth") > 0
    links = tab.page.get_by_role("link").evaluate_all("all => all.map(each => each.href)")
    assert [Path(link.removeprefix("file://")).is_file() for link in links] == [True] * 8
    assert tab.errors == []
    (cli.folder / "out/README.md").write_text("B is faster.")
    reseal(cli.folder / "out")
    cli("verify", "out", code=2)
