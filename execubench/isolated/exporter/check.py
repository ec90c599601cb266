"""Measures how far a written file's logits are from a reference model's."""

from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from execubench.errors import ExecubenchError
from execubench.isolated.native import bindings
from execubench.models.export_job import ExportJob, Figures

TEXT = (
    "The lighthouse stands on a rock two miles from the harbour. It was built in 1874, after three ships had been "
    "lost there in a single winter, and its lamp can be seen from twenty miles away. Every morning the keeper "
    "climbed the 142 steps, cleaned the glass and wrote the weather in a book.\n\n"
    "Question: How many steps did the keeper climb?\nAnswer: The keeper climbed 142 steps.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Water boils at a lower temperature on a mountain, because the air presses on it less. Paris is the capital of "
    "France, and Rome is the capital of Italy. Monday, Tuesday, Wednesday, Thursday and Friday are working days.\n\n"
)
SHORT_PREFILL = 8
SHORT_PREFILLS = 8
DECODE_STEPS = 48


@dataclass(frozen=True)
class Probe:
    """A text, and the calls that feed it to a file. Each call gives the logits of its last token."""

    tokens: Tensor
    calls: list[tuple[int, int]]


def plan_probe(job: ExportJob) -> Probe:
    """Plan two passes from position 0, each ending in decode steps: a short prompt, then one longer than a chunk."""
    long_prompt = [job.prefill_chunk + SHORT_PREFILL * index for index in range(SHORT_PREFILLS + 1)]
    calls: list[tuple[int, int]] = []
    for ends in ([SHORT_PREFILL], long_prompt):
        cuts = [0, *ends, *range(ends[-1] + 1, ends[-1] + 1 + DECODE_STEPS)]
        calls += pairwise(sorted({min(cut, job.window) for cut in cuts}))
    tokenizer = Tokenizer.from_file(str(job.checkpoint / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    text = [*tokenizer.encode("").ids, *islice(cycle(tokenizer.encode(TEXT, add_special_tokens=False).ids), job.window)]
    return Probe(torch.tensor([text[: calls[-1][1]]]), calls)


def reference_logits(model: Any, probe: Probe) -> Tensor:
    """Return the logits of one pass over the whole text, with no cache."""
    positions = torch.tensor([end - 1 for _, end in probe.calls])
    return _finite(model(probe.tokens, use_cache=False, logits_to_keep=positions).logits[0], "source model")


def load_file(pte: Path) -> Any:
    return bindings()._load_for_executorch(str(pte))


def file_logits(module: Any, probe: Probe) -> Tensor:
    rows = [
        module.forward([probe.tokens[:, start:end].clone(), torch.tensor([start])])[0] for start, end in probe.calls
    ]
    return _finite(torch.cat(rows), "exported file")


def compare(found: Tensor, expected: Tensor) -> Figures:
    found = found.double()
    expected = expected.double()
    divergence = expected.softmax(-1) * (expected.log_softmax(-1) - found.log_softmax(-1))
    centred = [logits - logits.mean(-1, keepdim=True) for logits in (found, expected)]
    return Figures(
        top1=(found.argmax(-1) == expected.argmax(-1)).double().mean().item(),
        mean_kl=divergence.sum(-1).mean().item(),
        mean_cosine=torch.cosine_similarity(*centred, dim=-1).mean().item(),
        max_abs_diff=(found - expected).abs().max().item(),
    )


def _finite(logits: Tensor, whose: str) -> Tensor:
    if not logits.isfinite().all():
        raise ExecubenchError(f"The {whose} gives logits that are NaN or infinite. Check the checkpoint's weights.")
    return logits
