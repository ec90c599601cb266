"""Changes that lose nothing must pass the guard: none at all, int8 exports against float32, and a newer runtime."""

import tempfile
from pathlib import Path
from typing import Any

from execubench import api
from execubench.schemas.comparison import ComparePlan

from . import real_models
from .models import MINI_LM, checkpoint_of
from .real_outputs import IMAGENET, write_sentences

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
# The two runtimes do differ in their times, by about as much as the default margin.
RUNTIMES: dict[str, Any] = {"a": "1.5.1", "b": "1.6.0", "margin": "25%"}


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        own_inputs: dict[str, dict[str, Any]] = {
            "resnet18": {"data_dir": str(real_models.photographs()), "preprocess": IMAGENET},
            "minilm": {
                "data_dir": str(write_sentences(folder)),
                "tokenizer": str(checkpoint_of(MINI_LM) / "tokenizer.json"),
            },
        }
        passed = [_passes(f"{each.name} against itself", folder, a=each, b=each) for each in small_files()]
        for model, own in own_inputs.items():
            a, b = (str(real_models.exported(f"{model}-{kind}")) for kind in ("fp32", "int8"))
            passed.append(_passes(f"{model} in int8, seeded", folder, a=a, b=b))
            plan = ComparePlan.model_validate({"a": {"model": a}, "b": {"model": b}, "models": [{"model": a, **own}]})
            passed.append(_passes(f"{model} in int8, real inputs", folder, plan=plan))
        for engine in ("builtin", "python"):
            passed.append(_passes(f"the default model under 1.6.0, {engine}", folder, **RUNTIMES, engine=engine))
    return all(passed)


def small_files() -> list[Path]:
    """The tests' models. They run in microseconds, so their times are the hardest to decide."""
    tensor_models = (each for each in FIXTURES.glob("cases/compare/*.pte") if not each.name.startswith("tiny"))
    return [FIXTURES / "tiny_llm/tiny.pte", FIXTURES / "runner/classifier.pte", *sorted(tensor_models)]


def _passes(title: str, folder: Path, **arms: Any) -> bool:
    result = api.compare(**arms, store=folder / "store")
    print(f"  {title}: exit code {result.exit_code}", flush=True)
    for gate in result.results.models[0].gates:
        print(f"    {gate.name}: {gate.verdict}, {gate.finding}")
    return result.exit_code == 0
