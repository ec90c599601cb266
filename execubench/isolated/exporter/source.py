"""The source model as transformers reads it, its rounded weights, and how far a file's logits are from its own."""

from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor, nn
from torchao.quantization import IntxUnpackedToInt8Tensor
from torchao.quantization.quantize_.workflows import IntxChooseQParamsAlgorithm
from transformers import LlamaForCausalLM

from execubench.errors import ExecubenchError
from execubench.models.export_job import ExportJob, Figures

# Rows are rounded in blocks that stay in the processor's cache through HQQ's twenty passes.
BLOCK_WEIGHTS = 2**17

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


def load_source(checkpoint: Path) -> Any:
    """Load a checkpoint.

    transformers would fill in missing weights at random and drop extra ones, so both are refused.
    """
    try:
        model, loading = LlamaForCausalLM.from_pretrained(
            checkpoint,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise ExecubenchError(
            f"Its weights can't be read ({error}). Fetch them again; in a Git clone, with git lfs pull."
        ) from error
    problems = {
        "are missing": loading["missing_keys"],
        "are not part of a Llama model of this configuration": loading["unexpected_keys"],
        "have another shape": [name for name, *_ in loading["mismatched_keys"]],
    }
    for problem, names in problems.items():
        if names:
            raise ExecubenchError(
                f"Its weights don't match its config.json: {len(names)} tensors {problem}, such as {min(names)}. "
                "Check that both come from the same model."
            )
    return model.eval().requires_grad_(False)


@dataclass(frozen=True)
class Scheme:
    dtype: torch.dtype
    group: int | None
    """Weights that share a scale; None for a whole row."""
    algorithm: IntxChooseQParamsAlgorithm


INT8_ROWS = Scheme(torch.int8, None, IntxChooseQParamsAlgorithm.AFFINE)
INT4_GROUPS = Scheme(torch.int4, 32, IntxChooseQParamsAlgorithm.HQQ_SCALE_ONLY)
LINEAR_SCHEMES = {"8da4w": INT4_GROUPS, "8da8w": INT8_ROWS}


@dataclass(frozen=True)
class Rounded:
    """A matrix as integer codes and their scales. Zero columns fill up its last group."""

    codes: Tensor
    scales: Tensor
    dtype: torch.dtype

    @staticmethod
    def stack(parts: list["Rounded"]) -> "Rounded":
        return Rounded(torch.cat([p.codes for p in parts]), torch.cat([p.scales for p in parts]), parts[0].dtype)

    @property
    def group(self) -> int:
        return int(self.codes.shape[1] // self.scales.shape[1])

    def values(self) -> Tensor:
        return (self.codes.unflatten(1, (-1, self.group)) * self.scales[..., None]).flatten(1)

    def linear_weight(self) -> Tensor:
        """Return the weight for a linear layer.

        A linear layer with this weight quantizes its input to int8, token by token.
        """
        zeros = torch.zeros_like(self.scales, dtype=torch.int8)
        return IntxUnpackedToInt8Tensor(
            self.codes, self.scales, zeros, self.dtype, (1, self.group), torch.float32, "int8_asym_per_token"
        )


def round_weights(model: Any, quantization: str) -> dict[nn.Module, Rounded]:
    """Round the embedding and every linear layer. ``model`` is left with the rounded values, still in fp32."""
    schemes = {nn.Linear: LINEAR_SCHEMES[quantization], nn.Embedding: INT8_ROWS}
    rounded = {}
    for module in model.modules():
        if scheme := schemes.get(type(module)):
            rounded[module] = _round_matrix(module.weight, scheme)
            # A new parameter, as a tied embedding and output layer are rounded differently.
            values = rounded[module].values()[:, : module.weight.shape[1]]
            module.weight = nn.Parameter(values, requires_grad=False)
    return rounded


def _round_matrix(weight: Tensor, scheme: Scheme) -> Rounded:
    columns = weight.shape[1]
    group = scheme.group or columns
    parts = []
    for rows in weight.split(max(1, BLOCK_WEIGHTS // columns)):
        padded = nn.functional.pad(rows, (0, -columns % group))
        part = IntxUnpackedToInt8Tensor.from_hp(
            padded, (1, group), scheme.dtype, intx_choose_qparams_algorithm=scheme.algorithm
        )
        # XNNPACK stores the scales of groups as bfloat16.
        scales = part.scale.bfloat16().float() if scheme.group else part.scale
        parts.append(Rounded(part.qdata, scales, scheme.dtype))
    return Rounded.stack(parts)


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
