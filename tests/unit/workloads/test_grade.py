import random
from functools import cache

import pytest

from tests.support.quality import execubench, parse_lines, write_lines


@cache
def graded(data, dataset, name):
    path = data / "verdicts" / f"{name}.jsonl"
    done = execubench("grade", dataset, path, "--data-dir", data / "datasets")
    assert done.returncode == 0, done.stderr
    return list(zip(parse_lines(path.read_text(encoding="utf-8")), parse_lines(done.stdout), strict=True))


def stable(verdict, line):
    if not line.get("unstable"):
        return verdict
    return {key: [v for at, v in enumerate(values) if at not in line["unstable"]] for key, values in verdict.items()}


@pytest.mark.integration
@pytest.mark.parametrize(
    ("dataset", "name", "count"),
    [
        ("gsm8k", "gsm8k", 5276),
        ("ifeval", "ifeval_gpt4", 541),
        ("multi-if", "multi_if_smollm2", 185),
        ("multi-if", "multi_if_reused_gpt4", 909),
    ],
)
def test_every_official_verdict_is_matched(third_party_data, dataset, name, count):
    pairs = graded(third_party_data, dataset, name)
    assert len(pairs) == count
    for line, result in pairs:
        assert result["id"] == line["id"]
        assert stable(result["verdict"], line) == stable(line["expected"], line)


@pytest.mark.integration
def test_the_ifeval_papers_gpt4_row(third_party_data):
    verdicts = [result["verdict"] for _, result in graded(third_party_data, "ifeval", "ifeval_gpt4")]
    # The paper has 416, 697, 429 and 712. The ranges are those of the official code over 20 seeds.
    assert 415 <= sum(all(each["strict"]) for each in verdicts) <= 417
    assert 696 <= sum(sum(each["strict"]) for each in verdicts) <= 698
    assert 429 <= sum(all(each["loose"]) for each in verdicts) <= 431
    assert 712 <= sum(sum(each["loose"]) for each in verdicts) <= 714


@pytest.mark.integration
@pytest.mark.parametrize(("dataset", "name"), [("ifeval", "ifeval_gpt4"), ("multi-if", "multi_if_smollm2")])
def test_twice_and_shuffled_gives_the_same(third_party_data, tmp_path, dataset, name):
    pairs = graded(third_party_data, dataset, name)
    pairs = pairs + [pair for pair in pairs if pair[0]["unstable"]] * 5
    random.Random(0).shuffle(pairs)
    path = write_lines(tmp_path / "shuffled.jsonl", [line for line, _ in pairs])
    done = execubench("grade", dataset, path, "--data-dir", third_party_data / "datasets")
    assert parse_lines(done.stdout) == [result for _, result in pairs]


@pytest.fixture
def data_dir(tmp_path):
    write_lines(tmp_path / "gsm8k/test.jsonl", [{"question": "Nine twice?", "answer": "#### 18"}])
    return tmp_path


def test_one_line_for_each_reply_however_the_file_was_saved(data_dir):
    path = data_dir / "replies.jsonl"
    lines = ['{"id": 0, "response": "#### 18"}', "", '{"ID": "0", "Response": "$18"}', '{"id": 0, "response": null}']
    path.write_bytes("\r\n".join(lines).encode("utf-16"))
    done = execubench("grade", "GSM8K", path, "--json", env={"EXECUBENCH_DATA_DIR": str(data_dir)})
    assert parse_lines(done.stdout) == [
        {"id": 0, "verdict": {"correct": True, "extracted": "18"}, "extra": {"correct_lenient": True}},
        {"id": "0", "verdict": {"correct": False, "extracted": "[invalid]"}, "extra": {"correct_lenient": True}},
        {"id": 0, "verdict": {"correct": False, "extracted": "[invalid]"}, "extra": {"correct_lenient": False}},
    ]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("dataset", "text", "message"),
    [
        ("gsm8", "", "Did you mean 'gsm8k'?"),
        ("gsm8k", "", "is empty"),
        ("gsm8k", '{"id": 0, "response": "a"}\n{"id": 7, "response": "a"}', "no row with the id '7'"),
        ("gsm8k", '{"id": 0, "reply": "a"}', "id 0 needs a 'response'"),
        ("gsm8k", '\n{"response": "a"}', ":2: 'id' is missing"),
        ("gsm8k", '{"id": 0, "response": "a"}\n{"id": ', ":2: not JSON"),
        ("ifeval", '{"id": 0, "response": "a"}', "pass --data-dir DIR with the file at DIR/ifeval/"),
    ],
)
def test_bad_input_prints_no_verdict_and_names_the_cause(data_dir, dataset, text, message):
    (data_dir / "replies.jsonl").write_text(text)
    cache = {"EXECUBENCH_CACHE": str(data_dir / "cache")}
    done = execubench("grade", dataset, data_dir / "replies.jsonl", "--data-dir", data_dir, env=cache)
    assert done.returncode == 1
    assert done.stdout == ""
    assert message in done.stderr
    assert "Traceback" not in done.stderr
