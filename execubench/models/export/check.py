"""Judges an export's logits. docs/export.md has the measurements behind the limits."""

from execubench.models.export.checkpoint_config import NotExportableError
from execubench.models.export.job import ExportResult, Figures
from execubench.schemas.export_report import Limits, LogitAgreement, LogitCheck, Quantization

# KL sees errors among the likely tokens. The cosine also works for a model that finds no token likely.
SOURCE_LIMITS: dict[Quantization, Limits] = {
    "fp32": Limits(max_mean_kl=1e-6, min_mean_cosine=0.999999),
    "8da8w": Limits(max_mean_kl=0.25, min_mean_cosine=0.95),
    "8da4w": Limits(max_mean_kl=1.0, min_mean_cosine=0.8),
}
# Rounding weights to four bits moves the logits as far as a subtle fault does. With the same rounding on both sides,
# only that of the activations is left, and the limits can be tight.
ROUNDED_SOURCE_LIMITS = Limits(max_mean_kl=0.05, min_mean_cosine=0.985)
MAX_HARMLESS_KL = 0.05
NEXT_TRY = {"8da4w": "--quantization 8da8w", "8da8w": "--quantization fp32", "fp32": "another --runtime"}


def judge(outcome: ExportResult, quantization: Quantization) -> LogitCheck:
    """Judge an export. Return the check's record, if the file passes."""
    rounded = None
    if figures := outcome.rounded_source:
        reference = "the source model with the same rounded weights"
        rounded = _within(figures, ROUNDED_SOURCE_LIMITS, reference, "--quantization fp32")
    source = _within(outcome.source, SOURCE_LIMITS[quantization], "the source model", NEXT_TRY[quantization])
    return LogitCheck(positions=outcome.positions, tokens=outcome.tokens, source=source, rounded_source=rounded)


def loss_warning(check: LogitCheck, quantization: Quantization) -> str | None:
    """Say so if a file that passed is far enough from its source to give worse answers."""
    if check.source.mean_kl <= MAX_HARMLESS_KL:
        return None
    return (
        f"This export is {check.source.mean_kl:.2g} nats from its source, which can cost a small model many of its "
        f"right answers. {NEXT_TRY[quantization]} stays closer. `execubench run --reference` measures the loss."
    )


def _within(figures: Figures, limits: Limits, reference: str, next_try: str) -> LogitAgreement:
    agreement = LogitAgreement(**figures.model_dump(), limits=limits)
    if not agreement.passed:
        raise NotExportableError(
            f"The exported file's logits are too far from those of {reference}: mean KL {figures.mean_kl:.3g} "
            f"(at most {limits.max_mean_kl:g}), mean cosine {figures.mean_cosine:.6f} "
            f"(at least {limits.min_mean_cosine:g}). No file was kept. Try {next_try}."
        )
    return agreement
