import json
import re

import pytest

from execubench.common.locations import cache_dir
from tests.support import ROOT
from tests.support.quality import execubench, write_lines

MANUAL = ROOT / "docs" / "datasets.md"


def stats(data_dir, *flags):
    done = execubench("datasets", "stats", "--data-dir", data_dir, *flags)
    return done.returncode, done.stdout


@pytest.mark.integration
def test_the_figures_in_the_manual_are_the_counted_ones(third_party_data):
    code, printed = stats(third_party_data / "datasets", "--json")
    counted = json.loads(printed)
    cited = re.findall(r"^\| `(gsm8k|ifeval|multi-if)` \| `(\w+)` \| ([^|]+) \|$", MANUAL.read_text(), re.MULTILINE)
    assert code == 0
    assert len(cited) > 15
    for dataset, figure, written in cited:
        value = counted[dataset][figure]
        assert written == (", ".join(map(str, value)) if isinstance(value, list) else str(value)), figure


@pytest.mark.integration
def test_a_dataset_that_cannot_be_had_does_not_stop_the_rest(tmp_path, monkeypatch):
    environments = cache_dir("environments")
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    (cache_dir() / "environments").symlink_to(environments)
    rows = [{"question": "Q", "answer": f"#### {answer}"} for answer in ("1,000", "-3", "7")]
    write_lines(tmp_path / "gsm8k/test.jsonl", rows)
    code, printed = stats(tmp_path, "--json")
    counted = json.loads(printed)
    assert code == 0
    assert list(counted) == ["gsm8k", "ifeval", "multi-if", "bfcl", "retrievalqa"]
    assert [counted["gsm8k"][name] for name in ("rows", "answers_with_commas", "negative_answers")] == [3, 1, 1]
    assert "--data-dir" in counted["ifeval"]["unavailable"]


@pytest.mark.integration
def test_a_damaged_file_is_shown_and_fails_the_command(tmp_path):
    write_lines(tmp_path / "gsm8k/test.jsonl", [{"question": "Q"}])
    code, printed = stats(tmp_path)
    assert code == 1
    assert re.search(r"gsm8k\n  error: .*'answer' is missing", printed)
    assert "\nbfcl\n" in printed
