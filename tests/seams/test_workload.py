"""The workload seam. Every registered workload is planned, run on the built-in engine, and analysed."""

import numpy as np
import pytest

from execubench.analysis.stages import raw_problems
from execubench.analysis.summarise import rebuild
from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.target import farm_targets
from execubench.engines.requests import Score
from execubench.pipeline.measuring import measure
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.load import checked_plan
from execubench.schemas.plan import Plan
from execubench.schemas.workload import Row, WorkloadSpec
from execubench.workloads.base import Workload
from execubench.workloads.registry import WORKLOADS, find_workload
from execubench.workloads.selection import new_bucket
from execubench.workloads.verdicts import ScoreDefinition, Tally, Verdict
from tests.stand_in.phone import APKS
from tests.support import PROGRAMS, TINY, WHISPER, recordings

# The settings that make a workload quick. One that is not listed gets one row.
QUICK = {
    "speed": {"prompt_tokens": 32, "steps": 4},
    "bfcl": {"name": "bfcl:simple_python", "max_tokens": 8, "tool_format": "prompted"},
    "sustained": {"minutes": 0.05, "rows": None},
    "long-context": {"name": "long-context:keys"},
    **{name: {"max_tokens": 8} for name in ("gsm8k", "ifeval", "multi-if", "retrievalqa")},
}
NEED_DATASETS = {"gsm8k", "ifeval", "multi-if", "retrievalqa"}


class Likeliest(Workload):
    """Scores the tiny model's own answer to a question, and another."""

    modality = "tokens"
    scores = {"accuracy": ScoreDefinition("rows whose every token was the likeliest / rows")}

    def plan(self, entry, subject):
        question = [{"role": "user", "content": "What is the capital of France?"}]
        prompt = subject.tokenizer.encode(subject.require_template().render(question))
        answers = {"own": [], "other": [5, 6]}
        rows = [Row(id=name, bucket="all", data={"prompt": prompt, "tokens": each}) for name, each in answers.items()]
        bucket = new_bucket("all", 1, prompt, None).model_copy(update={"modality": "tokens"})
        return WorkloadSpec(name="likeliest", uses_chat_template=True, buckets=[bucket], rows=rows)

    def converse(self, row, bucket, session):
        first = session.ask(Score(row.data["prompt"], [5], top=1)).scored[0]
        session.ask(Score(row.data["prompt"], row.data["tokens"] or [first.top[0][0]], top=3))

    def grade(self, conversations, data_dir):
        scored = (conversation.exchanges[1].scored for conversation in conversations)
        return [Verdict({"accuracy": Tally(all(each.top[0][0] == each.token for each in row))}) for row in scored]


def assembled(store, model, entry, data_dir=None, **settings):
    protocol = {"warmups": 1, "cooldown": "never"}
    plan = Plan.model_validate(
        {
            "models": [{"model": str(model), "reference": str(model)}],
            "workloads": [entry],
            "threads": 1,
            "protocol": protocol,
        }
    )
    return assemble(checked_plan(plan.model_copy(update=settings)), store, False, data_dir, PlanningSteps()).finish()


def summarised(grid, job, store, data_dir=None):
    measure(job, job.new_folder(), store)
    assert raw_problems(store.raw_job(job.entry.job_id)) == []
    summary = rebuild(grid, store, data_dir)
    assert summary.rejected == {}
    return [cell for cell in summary.cells if cell.state != "not_applicable"]


@pytest.mark.integration
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_goes_from_a_plan_to_numbers(name, store, tmp_path, request):
    workload = find_workload(name)
    data_dir = request.getfixturevalue("third_party_data") / "datasets" if name in NEED_DATASETS else tmp_path
    (tmp_path / "classify/0").mkdir(parents=True)
    np.save(tmp_path / "classify/0/a.npy", np.zeros((1, 4), np.float32))
    recordings(tmp_path / "transcribe")
    model = {"tensor": PROGRAMS / "classifier.pte", "tensor_to_text": WHISPER}.get(workload.modality, TINY)
    entry = {"name": name, "rows": 1} | QUICK.get(name, {})

    grid, (job,) = assembled(store, model, entry, data_dir)
    _, (again,) = assembled(store, model, entry, data_dir)
    (spec,) = job.spec.workloads
    assert again.key == job.key
    assert WorkloadSpec.model_validate_json(spec.model_dump_json()) == spec
    assert str(data_dir) not in spec.model_dump_json()
    assert workload.nominal_generations(checked_plan(Plan(models=["x"], workloads=[entry])).workloads[0]) >= 1

    cells = summarised(grid, job, store, data_dir)
    assert {cell.state for cell in cells} == {"measured"}
    assert sum(cell.rows_finished for cell in cells) == len(spec.rows)
    assert all(cell.metrics for cell in cells)


@pytest.fixture
def likeliest(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "likeliest", f"{__name__}:Likeliest")
    yield {"name": "likeliest"}
    find_workload.cache_clear()


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_a_workload_that_scores_tokens_needs_only_a_class_and_a_registration(likeliest, engine, store):
    grid, (job,) = assembled(store, TINY, likeliest, engine=engine)
    (cell,) = summarised(grid, job, store)
    assert cell.metrics["accuracy"].value == 0.5


def test_an_engine_that_gives_no_log_probabilities_is_refused_while_planning(likeliest, store):
    plan = checked_plan(
        Plan(models=[str(TINY)], workloads=[likeliest], devices=["farm:pixel-10"], apk=str(APKS / "released.apk"))
    )
    steps = PlanningSteps(lambda name, track: farm_targets(name, track, Site()))
    grid, _ = assemble(plan, store, False, None, steps).finish()
    (gap,) = grid.gaps
    assert gap.reason == "The workload needs log-probabilities, which execuserve does not give."
