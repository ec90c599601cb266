import pytest

from execubench.errors import ExecubenchError
from execubench.plans.assembly import tracks_of
from execubench.plans.load import checked_plan, load_plan, with_flags

CLEAN = """\
models:
  - model: m.pte
    chat_template: t.jinja
runtimes: [1.5.1]
workloads:
  - {name: long-context, rows: 3}
protocol:
  cache_mode: off
"""


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "t.jinja").touch()

    def load(text, **how):
        (tmp_path / "plan.yaml").write_text(text, **how)
        return checked_plan(load_plan(str(tmp_path / "plan.yaml")))

    return load


def test_paths_start_from_the_plan_and_scalars_stay_as_typed(plan, tmp_path):
    read = plan(CLEAN)
    assert read.models[0].model == str(tmp_path / "m.pte")
    assert read.models[0].chat_template == str(tmp_path / "t.jinja")
    assert read.runtimes == ["1.5.1"]
    assert read.protocol.cache_mode == "off"
    assert read.workloads[0].rows == 3


@pytest.mark.parametrize(
    ("text", "how"),
    [
        (CLEAN, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        (CLEAN, {"encoding": "utf-16"}),
        (CLEAN.replace("models", "Models").replace("chat_t", "Chat-T").replace("off", "OFF"), {}),
        (CLEAN.replace("long-context", "Long_Context").replace("[1.5.1]", "'1.5.1'"), {}),
        (CLEAN.replace("  ", "\u00a0\u00a0"), {"encoding": "utf-8"}),
        ("---\n# mine\n\n" + CLEAN + "threads:\nformat_version: 1\n\n", {}),
    ],
)
def test_a_plan_as_people_save_it_is_the_same_plan(plan, text, how):
    assert plan(text, **how) == plan(CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("workloads", "worklods", "plan.yaml:5: worklods: there is no such key. Did you mean 'workloads'?"),
        ("rows", "row", "plan.yaml:6: workloads[0].row: there is no such key. Did you mean 'rows'?"),
        ("long-context", "smok", "plan.yaml:6: workloads[0]: There is no workload 'smok'. Did you mean 'smoke'?"),
        ("rows: 3", "rows: -3", "plan.yaml:6: workloads[0].rows: "),
        (
            "protocol:",
            "threads: 0\nprotocol:",
            "plan.yaml:7: threads: a count from 1 to 1024 is needed here, or `app`, not",
        ),
        ("protocol:", "threads: [2, 0]\nprotocol:", "plan.yaml:7: threads[1]: a count from 1"),
        ("protocol:", "threads: 2, many\nprotocol:", "plan.yaml:7: threads[1]: a count from 1"),
        ("protocol:", "backend_options: {a.b: [1]}\nprotocol:", "plan.yaml:7: backend_options.a.b: Input should be"),
        ("protocol:", "runner_env: {a b: c}\nprotocol:", "plan.yaml:7: runner_env.a b: "),
        ("rows: 3", "steps: 3", "takes no 'steps'"),
        ("off", "of", "plan.yaml:8: protocol.cache_mode: Input should be 'conversation' or 'off'"),
        ("1.5.1", "1.10", "plan.yaml:4: runtimes[0]: There is no pinned environment for ExecuTorch '1.10'"),
        ("protocol:", "Models: x\nprotocol:", "plan.yaml:7: models: this key is given twice"),
        ("protocol:", "max_device_minutes: .nan\nprotocol:", "plan.yaml:7: max_device_minutes"),
        ("protocol:", "format_version: 2\nprotocol:", "Upgrade execubench"),
        ("  cache_mode", "\tcache_mode", "Indent with spaces"),
        (CLEAN, "", "plan.yaml:1: a plan is"),
        (CLEAN, "models: " + "[" * 100_000, "nest"),
        (CLEAN, "models: " + "[" * 20 + "]" * 20, "nests deeper"),
        (CLEAN, "a: &a [*a]", "aliases expand"),
        (
            CLEAN,
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(9)),
            "aliases expand",
        ),
        (CLEAN, "#" * 2**21, "over the limit"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_named_with_its_line(plan, old, new, said):
    with pytest.raises(ExecubenchError) as error:
        plan(CLEAN.replace(old, new))
    assert said in str(error.value)


def test_flags_replace_what_the_plan_says(plan):
    flags = {"every_model": {"tokenizer": "t.json"}, "every_workload": {"rows": None}, "settings": {"threads": 3}}
    changed = with_flags(plan(CLEAN), workloads=["Long-Context", "smoke"], **flags)
    assert [(entry.name, entry.rows) for entry in changed.workloads] == [("long-context", 3), ("smoke", None)]
    assert changed.threads == 3
    assert changed.models[0].tokenizer == "t.json"


def test_a_track_can_set_a_value_back_to_its_default(plan):
    read = plan(
        "models: m.pte\nworkloads: smoke\nprotocol: {cooldown: never, fixed_performance: true, warmups: 1}\n"
        "tracks: [{name: control, protocol: {cooldown: each, fixed_performance: false}}]\n"
    )
    flagged = with_flags(read, every_model={}, every_workload={"rows": 2}, settings={})
    ((_, control),) = tracks_of(checked_plan(flagged))
    assert control.protocol.cooldown == "each"
    assert not control.protocol.fixed_performance
    assert control.protocol.warmups == 1
