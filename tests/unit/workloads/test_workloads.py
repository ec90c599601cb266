from dataclasses import replace
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Library
from tokenizers.processors import TemplateProcessing

from execubench.common.locations import packaged
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.plan import WorkloadEntry
from execubench.workloads.base import Subject
from execubench.workloads.long_context import TASKS, found
from execubench.workloads.registry import find_workload
from execubench.workloads.smoke import holds_any
from execubench.workloads.speed import cut_prompt
from tests.support.scripted_engine import planned

TEXT = packaged("data", "workloads", "opticks.txt").read_text()


@pytest.fixture(scope="module")
def plan(tiny):
    subject = Subject(tiny.tokenizer, tiny.files.chat_template, 2048)
    return lambda name, about=(), **entry: find_workload(name).plan(
        WorkloadEntry(name=name, **entry), replace(subject, **dict(about))
    )


@pytest.fixture(scope="module")
def with_start_token(tiny, tmp_path_factory):
    """Like Llama's, and with the truncation that some tokenizer files carry."""
    library = Library.from_file(str(tiny.files.tokenizer))
    path = tmp_path_factory.mktemp("bos") / "tokenizer.json"
    library.post_processor = TemplateProcessing(single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    library.enable_truncation(16)
    library.save(str(path))
    return Tokenizer(path)


@pytest.mark.integration
@given(st.integers(2, 5000))
def test_a_speed_prompt_has_exactly_its_length(tiny, with_start_token, length):
    assert len(tiny.tokenizer.encode(cut_prompt(TEXT, length, tiny.tokenizer))) == length
    assert len(with_start_token.encode(cut_prompt(TEXT, length, with_start_token))) == length - 1


def test_a_start_token_is_added_once(with_start_token):
    assert with_start_token.encode_raw("<|endoftext|> a") == with_start_token.encode_raw(" a")
    assert with_start_token.encode_raw(" a")[0] == 0


@pytest.mark.parametrize(
    ("window", "runnable"),
    [(385, ["p128-d64", "p128-d256"]), (384, ["p128-d64"]), (192, ["p64-d64"]), (64, ["p32-d16"]), (16, [])],
)
def test_only_buckets_that_fit_run(plan, window, runnable):
    spec = plan("speed", {"window": window})
    assert [bucket.name for bucket in spec.buckets if not bucket.not_applicable] == runnable
    assert len(spec.rows) == 10 * len(runnable)


def test_a_larger_suite_extends_a_smaller(plan):
    for name in ("smoke", "long-context:needle"):
        small, large = ([row for row in plan(name, rows=n).rows if row.bucket in ("all", "needle-25")] for n in (2, 4))
        assert small == large[:2]
    assert plan("smoke", rows=5).rows != plan("smoke", {"seed": 1}, rows=5).rows


@given(st.integers(), st.integers(4, 3000))
def test_a_haystack_has_one_right_answer(seed, size):
    for name in ("needle", "keys"):
        task = TASKS[name](Random(seed), size)
        key = task.prompt.rpartition(" ")[2].rstrip("?")
        assert task.prompt.count(key) == 2
        assert f"{key} is {task.expected[0]}." in task.prompt
    task = TASKS["aggregation"](Random(seed), size)
    words = task.prompt.split("\n\n")[1].split()
    assert min(map(words.count, task.expected)) > max(map(words.count, set(words) - set(task.expected)))


def test_answers_count_only_as_whole_words_and_numbers():
    assert holds_any("It is 42.", ["42"])
    assert holds_any("PARIS!", ["Paris"])
    assert not any(holds_any(reply, ["42"]) for reply in ("420", "4.42", "42.5", "<think>42</think> 7", None))


@pytest.mark.parametrize("name", ["keys", "aggregation"])
def test_copying_the_haystack_scores_little_and_the_answer_scores_fully(name):
    tasks = [TASKS[name](Random(seed), 500) for seed in range(100)]
    assert all(found(task, f"It is {' and '.join(task.expected).upper()}.") == len(task.expected) for task in tasks)
    assert not any(found(task, "9".join(["", *task.expected])) for task in tasks)
    assert sum(found(task, task.prompt) / len(task.expected) for task in tasks) < 25


@pytest.mark.integration
@pytest.mark.parametrize(
    "name",
    ["speed", "long-context", "long-context:keys", "retrievalqa", "retrievalqa:context", "retrievalqa:search"],
)
def test_a_budget_counts_the_generations_that_a_plan_chooses(name, request):
    data_dir = request.getfixturevalue("third_party_data") / "datasets" if "retrieval" in name else None
    window = 2**17 if data_dir else 8192  # The tiny tokenizer makes passages long, and no row may be set aside.
    spec = planned(name, window=window, data_dir=data_dir, rows=4)
    workload = find_workload(name)
    chosen = sum(map(workload.generations, spec.rows))
    assert workload.nominal_generations(WorkloadEntry(name=name, rows=4)) == chosen
