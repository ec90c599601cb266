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

from execubench.analysis import stages
from execubench.analysis.stages import raw_problems
from execubench.analysis.tables import write_csv, write_parquet
from execubench.compare.pages import store_comparison
from execubench.compare.rows import judged_again
from execubench.errors import ExecubenchError
from execubench.publish.build import build_publication
from execubench.publish.checking import verify_publication
from execubench.schemas.summary import Summary
from execubench.store.raw import RawJob
from execubench.verification.results import read_results, verify_results
from tests.support import ROOT, cell_of
from tests.support.alterations import alterations, edited, reseal, results_problems
from tests.support.frozen import TENSOR_COMPARISON, unpacked

pytestmark = pytest.mark.integration

OTHER_CODE = "f" * 64


def underivable(file):
    """Return the fields that the manual lists for a file."""
    rows = re.findall(rf"(?m)^\| `{re.escape(file)}` \| (.+?) \|", (ROOT / "docs/evidence.md").read_text())
    return {name for row in rows for name in re.findall("`(.+?)`", row)}


def verified(folder):
    return verify_publication(folder) if (folder / "publication.json").exists() else verify_results(folder)


def unnoticed(file, folder):
    """Alter each field in turn, and return those that pass and that the manual does not list.

    A page that no longer fits does not count, since whoever alters a field can draw the pages again.
    """
    with edited(folder / "summary.json" if file.name == "grid.json" else file) as stated:
        stated["pages_sha256"] = OTHER_CODE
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
            if verified(folder).outcome not in ("broken", "differs"):
                passed.append(f"{how} {name}")
        except ExecubenchError as error:
            assert "Upgrade" in str(error), name
    file.write_text(original)
    reseal(folder)
    assert verified(folder).outcome == "verified"
    return passed


def as_if_other_code_drew_it(record):
    with edited(record) as stated:
        stated["pages_sha256"] = OTHER_CODE
    reseal(record.parent)


@pytest.fixture
def tables_made_once(monkeypatch, tmp_path):
    """No raw file changes in these tests, and reading them is most of the time of `verify`."""

    def make_tables(raw, tables, data_dir):
        if not (made := tmp_path / "tables" / raw.folder.name).exists():
            stages.make_tables(raw, made, data_dir)
        shutil.copytree(made, tables)

    for module in ("verification.results", "publish.checking"):
        monkeypatch.setattr(f"execubench.{module}.make_tables", make_tables)
    monkeypatch.setattr("execubench.verification.results.raw_problems", cache(raw_problems))


@pytest.fixture
def cli(plain_cli):
    return plain_cli


@pytest.fixture
def results(finished):
    return Path(finished["results"])


@pytest.fixture
def published(results, tmp_path):
    build_publication(results, tmp_path / "out", None)
    return tmp_path / "out"


@pytest.fixture
def compared(tmp_path):
    """Today's results of a recorded comparison, alone in a store."""
    store = unpacked("store-0.2", tmp_path / "compared")
    judged = judged_again(read_results(store.results(TENSOR_COMPARISON)), store, None)
    for kind in ("results", "raw"):
        shutil.rmtree(store.root / kind)
    return store_comparison(judged, store)


@pytest.mark.slow
@pytest.mark.usefixtures("tables_made_once")
@pytest.mark.parametrize("name", ["summary.json", "grid.json"])
def test_every_field_of_a_run_is_derived_or_listed(results, name):
    assert unnoticed(results / name, results) == []


@pytest.mark.slow
def test_every_field_of_a_comparison_is_derived_or_listed(compared):
    assert unnoticed(compared / "compare.json", compared) == []


@pytest.mark.slow
@pytest.mark.usefixtures("tables_made_once")
def test_every_field_of_a_published_folder_is_derived_or_listed(published):
    assert unnoticed(published / "publication.json", published) == []


@pytest.mark.usefixtures("tables_made_once")
@pytest.mark.parametrize("name", ["cells", "requests", "scores"])
def test_a_published_table_can_lose_or_gain_no_column(published, name):
    table = pq.read_table(file := published / f"data/{name}.parquet")
    dropped = [table.drop_columns(column) for column in random.Random(7).sample(table.column_names, 4)]
    for altered in (*dropped, table.append_column("added", pa.nulls(len(table)))):
        pq.write_table(altered, file)
        reseal(published)
        assert verified(published).problems[0].startswith(f"{file}: ")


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


def test_a_page_that_says_something_else_never_verifies(results, published, compared):
    for page, record in (
        (results / "report.html", "summary.json"),
        (published / "README.md", "publication.json"),
        (compared / "compare.md", "compare.json"),
    ):
        folder, text = page.parent, page.read_text()
        page.write_text(text.replace("80.0%", "99.0%") if "80.0%" in text else "B is faster.")
        reseal(folder)
        assert verified(folder).problems == [f"{page}: is not what the results give when it is drawn again"]
        as_if_other_code_drew_it(folder / record)
        assert (verified(folder).conclusion()[1], list(verified(folder).not_checked)) == (4, [str(page)])


def test_pages_that_name_other_code_are_still_drawn_again(results):
    as_if_other_code_drew_it(results / "summary.json")
    found = verify_results(results)
    assert (found.outcome, "report.html" in found.derived) == ("verified", True)


@pytest.mark.parametrize("claim", [{"analysis_sha256": "0" * 64}, {"execubench": "0.1.0"}, {"execubench": "0.2.0"}])
def test_naming_another_version_excuses_nothing(results, claim):
    with edited(results / "summary.json") as summary:
        summary.update(claim, pages_sha256=OTHER_CODE)
        for cell in summary["cells"]:
            cell.update(flags={}, caveats=[])
            for estimate in cell["metrics"].values():
                del estimate["interval"]
    reseal(results)
    assert verified(results).outcome in ("broken", "differs")


def test_an_altered_table_does_not_reach_a_report(cli, finished, monkeypatch):
    cli("report")
    raw = RawJob(Path(finished["jobs"][1]["raw"]))
    tables = cli.store / "tables" / raw.folder.name
    scores = pq.read_table(tables / "scores.parquet")
    all_right = scores.set_column(scores.schema.get_field_index("hits"), "hits", scores["of"])

    def accuracy_when_stamped_by(cache):
        monkeypatch.setenv("EXECUBENCH_CACHE", str(cache))
        (tables / "grade.stamp").unlink()
        assert stages.once("grade", raw, tables, lambda: pq.write_table(all_right, tables / "scores.parquet"))
        return cell_of(cli.json("report"), "smoke")["metrics"]["accuracy"]["value"]

    assert accuracy_when_stamped_by(cli.folder / "another machine") == 0.8
    assert accuracy_when_stamped_by(cli.cache) == 1, "only the key sets that stamp apart from a real one"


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
