import json
import re

import pytest

from execubench.common.locations import cache_dir
from tests.support.quality import execubench, write_lines

COUNTED = {
    "gsm8k": {"rows": 1319, "answers_with_commas": 14, "negative_answers": 2, "answers_with_decimals": 0},
    "ifeval": {
        "rows": 541,
        "instructions": 834,
        "instruction_types": 25,
        "rows_with_language_detection": 95,
        "rows_needing_punkt": 64,
        "rows_needing_800_words": 6,
        "keys_counting_a_non_letter": ["1122", "1129"],
    },
    "multi-if": {
        "rows": 909,
        "rows_without_third_turn": 13,
        "instructions_per_turn": [1380, 2289, 3152],
        "distinct_first_prompts": 484,
        "rows_opening_with_an_ifeval_prompt": 909,
        "rows_needing_800_words": 41,
        "keys_counting_a_non_letter": ["1122:18:en"],
    },
}


def stats(data_dir, *flags):
    done = execubench("datasets", "stats", "--data-dir", data_dir, *flags)
    return done.returncode, done.stdout


@pytest.mark.integration
def test_the_figures_of_the_real_files(third_party_data):
    code, printed = stats(third_party_data / "datasets", "--json")
    counted = json.loads(printed)
    assert code == 0
    assert {name: {figure: counted[name][figure] for figure in figures} for name, figures in COUNTED.items()} == COUNTED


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
