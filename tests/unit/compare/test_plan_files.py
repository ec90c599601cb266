"""A sweep's plan file, and the flags over it."""

import shutil

import pytest

from execubench.compare.load import plan_from_flags
from execubench.errors import ExecubenchError
from tests.support import SMALL

PLAN = """
a: old
B: {model: new, options: {XnnpackBackend.weight_cache_enabled: true}}
margin: 10%
margins: {memory: 20%, min-cosine: 0.9}
skip gates: file-size
models:
  - model: old/one.pte
    workloads: [classify]
    data_dir: rows
    min_cosine: 0.5
  - old/two.pte
"""


@pytest.fixture
def plan_file(tmp_path):
    for folder in ("old", "new", "rows"):
        (tmp_path / folder).mkdir()
        for name in ("one", "two"):
            shutil.copy(SMALL, tmp_path / folder / f"{name}.pte")

    def write(text=PLAN):
        (tmp_path / "plan.yaml").write_text(text)
        return str(tmp_path / "plan.yaml")

    return write


def test_paths_start_from_the_file(plan_file, tmp_path):
    plan = plan_from_flags(plan_file())
    assert (plan.a.model, plan.b.model) == (str(tmp_path / "old"), str(tmp_path / "new"))
    assert plan.b.options == {"XnnpackBackend.weight_cache_enabled": True}
    assert [(each.model, each.data_dir) for each in plan.models] == [
        (str(tmp_path / "old/one.pte"), str(tmp_path / "rows")),
        (str(tmp_path / "old/two.pte"), None),
    ]
    assert (plan.margin, plan.margins.memory, plan.skip_gates) == (0.1, 0.2, ["file size"])
    assert len(plan_from_flags(plan_file("a: old\nb: new\n")).models) == 2


def test_flags_replace_only_what_they_name(plan_file):
    flags = {"min_cosine": 0.7, "accuracy_margin": "1%", "skip_gates": ["Time"], "profile": False}
    plan = plan_from_flags(plan_file(PLAN + "profile: yes\n"), b="threads=2", workloads=["transcribe"], **flags)
    assert (plan.b.model, plan.b.threads, plan.profile) == (None, 2, True)
    assert (plan.margin, plan.margins.memory, plan.margins.min_cosine, plan.margins.smoke) == (0.1, 0.2, 0.7, 0.01)
    assert plan.skip_gates == ["file size", "time"]
    assert {(each.workloads, each.min_cosine) for each in plan.models} == {(None, None)}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("data_dir: rows", "datadir: rows", r"plan.yaml:10: models\[0\].datadir: .* Did you mean 'data_dir'"),
        ("data_dir: rows", "data_dir: none", "plan.yaml:10: .* is no folder"),
        ("[classify]", "[clasify]", "plan.yaml:9: .* Did you mean 'classify'"),
        ("[classify]", "[contract]", "contract has no score to compare"),
        ("[classify]", "[{name: classify, replicates: 3}]", "takes no replicates"),
        ("[classify]", "[{name: speed, rows: 3}]", "speed takes no settings here"),
        ("min_cosine: 0.5", "reference: old/two.pte", "A is the reference"),
        ("a: old", "a: nowhere", "plan.yaml:2: a: The arm 'nowhere' is no version and no file"),
        ("a: old", "", "Add --a"),
        ("file-size", "speed", "plan.yaml:6: skip_gates"),
        ("memory: 20%", "memmory: 20%", "Did you mean 'memory'"),
        ("memory: 20%", "memory: 20", "plan.yaml:5: margins.memory: .* 20%"),
    ],
)
def test_a_mistake_is_named_with_its_line(plan_file, old, new, said):
    with pytest.raises(ExecubenchError, match=said):
        plan_from_flags(plan_file(PLAN.replace(old, new)))


def test_an_unknown_gate_is_refused():
    with pytest.raises(ExecubenchError, match="Did you mean 'outputs'"):
        plan_from_flags(a="threads=1", b="threads=2", skip_gates=["output"])
