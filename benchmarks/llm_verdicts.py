"""The figures of `verdicts` for an LLM on two threads, from fewer comparisons."""

from dataclasses import replace

from execubench.compare.planning import PlannedComparison

from .models import SMOL_135M, compact
from .verdicts import planned_comparison, tallies

SAME = 3
HEAVIER = 3


def main() -> bool:
    same = tallies("itself", _planned, SAME)
    heavier = tallies("a tenth more tokens", _with_more_tokens, HEAVIER)
    return not (same["faster"] or same["slower"]) and heavier["slower"] == HEAVIER


def _planned(design: str, prompt_tokens: int = 20, steps: int = 10) -> PlannedComparison:
    model = compact(SMOL_135M, "8da4w", 2048)
    shape = {"prompt_tokens": prompt_tokens, "steps": steps}
    return planned_comparison(model, model, design=design, threads=2, protocol={"warmups": 1}, **shape)


def _with_more_tokens(design: str) -> PlannedComparison:
    """Give B a longer prompt and more steps. No export does exactly a tenth more work than another."""
    plain = _planned(design)
    longer = _planned(design, prompt_tokens=22, steps=11)
    return replace(plain, spec=plain.spec.model_copy(update={"arms": (plain.spec.arms[0], longer.spec.arms[1])}))
