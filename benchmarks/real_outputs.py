"""Whether each output's figures equal those of a plain PyTorch loop to four digits, on trained models."""

import json
import math
import tempfile
from pathlib import Path

from execubench import api

from . import real_models
from .models import MINI_LM, checkpoint_of

SENTENCES = 48
RELATIVE_TOLERANCE = 5e-5
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        texts = write_sentences(folder)
        met = [_check(model, texts, folder) for model in real_models.SOURCES]
    return all(met)


def write_sentences(folder: Path) -> Path:
    (texts := folder / "sentences").mkdir()
    for number, sentence in enumerate(real_models.sentences()[:SENTENCES]):
        (texts / f"{number}.txt").write_text(sentence, encoding="utf-8")
    return texts


def _check(name: str, texts: Path, folder: Path) -> bool:
    pte = real_models.exported(name)
    entry: dict[str, object] = {"model": str(pte), "reference": str(pte.with_suffix(".pt2"))}
    if (source := real_models.SOURCES[name]) == MINI_LM:
        data, entry["tokenizer"] = texts, str(checkpoint_of(source) / "tokenizer.json")
    else:
        data, entry["preprocess"] = real_models.photographs(), IMAGENET
    (plan := folder / "plan.json").write_text(json.dumps({"models": [entry], "workloads": "fidelity"}))
    cells = api.run(plan, data_dir=data, store=folder / "store").cells.to_pylist()
    ours = {row["metric"]: row["value"] for row in cells}
    is_met = True
    for output, expected in json.loads(real_models.in_pytorch("measure", name, pte, data)).items():
        found = {metric: ours.get(f"{metric}:{output}", ours.get(metric)) for metric in expected}
        wrong = [
            f"{metric} is {found[metric]}, and PyTorch's {value}"
            for metric, value in expected.items()
            if not math.isclose(found[metric] or 0, value, rel_tol=RELATIVE_TOLERANCE)
        ]
        figures = ", ".join(f"{metric} {value:.6g}" for metric, value in expected.items())
        print(f"  {name}, {output}: {figures}: {'MISSED: ' + '; '.join(wrong) if wrong else 'met'}", flush=True)
        is_met &= not wrong
    return is_met
