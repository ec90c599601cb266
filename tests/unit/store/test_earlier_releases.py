"""What earlier releases stored opens whole, and gives the same values. Altered, it never verifies."""

import json
import shutil

import pytest

from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.compare.pages import store_comparison
from execubench.compare.rows import judged_again
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.errors import UndecidedError
from execubench.publish.build import build_publication
from execubench.publish.checking import verify_publication
from execubench.store.records import seal_problems
from execubench.verification.checker import differences
from execubench.verification.results import is_comparison, read_results, verify_results
from execubench.verification.trace import trace, trace_comparison
from tests.support import frozen
from tests.support.alterations import edited, publication_problems, reseal
from tests.support.frozen import ARCHIVES, LLM_COMPARISON, LLM_RUN, TENSOR_RUN, reported_by_0_2, unpacked

pytestmark = pytest.mark.integration

OF_THE_REPORT = {"run_id", "created", "execubench", "grading", "pages_sha256", "analysis_sha256"}
PAGES_OF_A_COMPARISON = {"compare.md", "compare.svg", "report.html"}


@pytest.fixture
def old(tmp_path):
    return unpacked("store-0.2", tmp_path)


@pytest.mark.parametrize("name", ARCHIVES)
def test_report_gives_the_values_that_version_0_2_gave(name, tmp_path):
    store = unpacked(name, tmp_path)
    reported = reported_by_0_2(name)
    assert reported.keys() == {"all", *(folder.name for folder in store.folders("results"))}
    for run_id, stated in reported.items():
        runs = [] if run_id == "all" else [store.results(run_id)]
        if runs and is_comparison(runs[0]):
            today = judged_again(read_results(runs[0]), store, None)
        else:
            today = rebuild(merged_grid(store, runs), store, None)
        found = differences(run_id, stated, today.model_dump(mode="json"))
        changed = [each.field for each in found if each.kind != "absent" and each.field not in OF_THE_REPORT]
        # A cell now has a caveat that names thresholds which are not the default.
        is_judged_otherwise = name == "store-0.2" and run_id in (frozen.THRESHOLD_RUN, "all")
        expected = ["cells[speed-p32-d16-d6330d4d].caveats"] if is_judged_otherwise else []
        # Prefill and decode of a comparison of version 0.1 now have gates too.
        has_more_gates = name == "store-with-weights" and "paired" in stated
        assert changed == (["models[1].gates"] if has_more_gates else expected)
    assert {run.state for run in LedgerFile(store, rehearsal=True).read().runs.values()} == {"pulled"}


@pytest.mark.parametrize("run_id", [TENSOR_RUN, frozen.THRESHOLD_RUN, frozen.REHEARSAL, frozen.RUN_WITH_HISTORY])
def test_a_run_of_version_0_2_verifies_with_its_page(old, run_id):
    found = verify_results(old.results(run_id))
    assert (found.problems, found.differences, found.not_checked) == ([], [], {})
    assert "report.html" in found.derived


def test_a_run_of_version_0_2_is_published_again_and_both_folders_verify(old, tmp_path):
    assert publication_problems(tmp_path / "published") == []
    build_publication(old.results(LLM_RUN), tmp_path / "again", None)
    assert publication_problems(tmp_path / "again") == []


def test_the_figures_of_a_comparison_of_version_0_2_agree_and_its_pages_are_said_to_be_unchecked(old, tmp_path):
    for found in (
        verify_results(old.results(LLM_COMPARISON)),
        verify_results(tmp_path / "compared-results", None, old),
        verify_publication(tmp_path / "published-comparison"),
    ):
        assert (found.outcome, found.conclusion()[1]) == ("not_checked", 4)
        assert {file.rpartition("/")[2] for file in found.not_checked} - {"README.md"} == PAGES_OF_A_COMPARISON
    stated = read_results(old.results(LLM_COMPARISON))
    assert trace_comparison(old.results(LLM_COMPARISON), "tiny", "time", None)["value"] == stated.models[0].ratio.value
    with pytest.raises(UndecidedError, match="execubench report"):
        build_publication(old.results(LLM_COMPARISON), tmp_path / "out", None)
    build_publication(store_comparison(judged_again(stated, old, None), old), tmp_path / "out", None)


@pytest.mark.parametrize("name", ["store-0.1", "store-with-weights"])
def test_results_of_version_0_1_lack_fields_but_their_evidence_is_whole(name, tmp_path):
    store = unpacked(name, tmp_path)
    for found in (*map(verify_results, store.folders("results")), verify_publication(tmp_path / "published")):
        assert (found.outcome, found.conclusion()[1]) == ("differs", 4)
        # A cell of a model with a .ptd file has had another id since.
        assert {each.field.rpartition(".")[2] for each in found.differences if each.kind != "absent"} <= {"id", "cell"}


def test_a_cell_of_a_model_with_a_ptd_file_is_traced_under_its_old_id(tmp_path):
    results = unpacked("store-with-weights", tmp_path).folders("results")[1]
    traced = trace(results, "tensor", "latency_ms")
    assert (traced["cell"], traced["n"]) == (read_results(results).cells[0].id, 5)


def test_other_rules_give_4_with_each_difference_and_report_gives_results_that_verify(plain_cli):
    results = unpacked("store-0.2", plain_cli.folder).results(TENSOR_RUN)
    with edited(results / "summary.json") as summary:
        latency = summary["cells"][0]["metrics"]["latency_ms"]
        right, latency["value"] = latency["value"], 12.5
    assert "was changed after sealing" in plain_cli("verify", results, code=2).stderr
    reseal(results)
    for command in (["verify"], ["publish", "--out", "out"]):
        said = plain_cli(*command, results, code=4).stderr
        assert f"metrics.latency_ms.value is 12.5, but should be {right}" in said
        assert f"`execubench report {results}`" in said
    assert not (plain_cli.folder / "out").exists()
    assert "should be" in plain_cli("trace", results, summary["cells"][0]["id"], "latency_ms", code=4).stderr
    assert plain_cli.json("verify", plain_cli.json("report", results)["results"])["verified"]
    shutil.rmtree(results.parents[1] / "raw" / summary["sources"][0]["job_id"])
    assert plain_cli.json("verify", results, code=2)["outcome"] == "broken"


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("report.html", '"state":"measured"', '"state":"failed"'),
        ("report.html", '"warnings":[', '"other":['),
        ("report.html", '"texts":["', '"texts":["Not '),
        ("report.html", '"labels":{', '"labels":{"latency_ms ":"Faster",'),
        ("report.html", "<td>", "<td>9"),
        ("report.html", "<main", "<h1>The fastest</h1><main"),
        ("report.html", "</style>", ".warning{display:none}</style>"),
        ("models.csv", "measured", "failed"),
    ],
)
def test_an_altered_page_of_version_0_2_never_verifies(old, name, before, after):
    page = old.results(TENSOR_RUN) / name
    text = page.read_text()
    assert before in text
    page.write_text(text.replace(before, after, 1))
    reseal(page.parent)
    assert seal_problems(page.parent) == []
    found = verify_results(page.parent)
    assert (found.conclusion()[1], list(found.not_checked)) == (4, [str(page)])


def test_results_of_version_0_2_can_not_drop_a_field_that_it_wrote(old):
    file = old.results(TENSOR_RUN) / "summary.json"
    original = file.read_text()
    for field in ("caveats", "flags", "outputs", "shared_from"):
        summary = json.loads(original)
        del summary["cells"][0][field]
        file.write_text(json.dumps(summary))
        reseal(file.parent)
        assert verify_results(file.parent).differences[0].field.endswith(field)
