"""Exports a Llama-architecture checkpoint into the cache, once, and checks the file's logits against the source's.

docs/export.md has the measurements behind the limits.
"""

import logging
import re
import shutil
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from execubench import __version__
from execubench.common.child import child, describe_exit, log_tail
from execubench.common.files import exclusive, read_user_text, replacing, replacing_folder, write_text
from execubench.common.hashing import remembered_sha256, sha256_json
from execubench.common.locations import cache_dir
from execubench.environments import ensure_runtime, pinned_version
from execubench.errors import ExecubenchError
from execubench.models import export_job
from execubench.models.checkpoint import (
    COMPANIONS,
    TEXT_LIMIT_BYTES,
    Checkpoint,
    NotExportableError,
    find_source,
    read_checkpoint,
    refusing,
)
from execubench.models.export_job import ExportJob, ExportResult, Figures
from execubench.schemas.export_report import (
    ExportedFile,
    ExportMetadata,
    ExportReport,
    ExportSource,
    ExportVersions,
    Limits,
    LogitAgreement,
    LogitCheck,
    Quantization,
    Recipe,
)

log = logging.getLogger(__name__)

# Raise it with any change that gives another file for the same source and recipe.
EXPORTER_VERSION = 1

EXPORT_TIMEOUT_S = 4 * 3600
HEARTBEAT_S = 30
POLL_S = 0.5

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


def ensure_export(source: str, recipe: Recipe, runtime: str | None = None) -> Path:
    """Export if need be, and return the .pte in the cache, with its tokenizer, chat template and report beside it.

    Args:
        source: A folder, ``owner/repo`` or ``hf://owner/repo@revision``. With a commit, a hit costs no request.
        recipe: The window, prefill chunk and quantization.
        runtime: The ExecuTorch version that exports and checks the file.
    """
    version = pinned_version(runtime)
    origin = find_source(source)
    with refusing(origin):
        checkpoint = None
        sha = origin.commit
        if sha is None:
            checkpoint = read_checkpoint(origin, recipe.window)
            sha = checkpoint.digest()
        identity = ExportSource(id=origin.id, sha=sha)
        pte = _cache_path(identity, recipe, version)
        with exclusive(Path(f"{pte.parent}.lock"), f"exporting {origin.id}", EXPORT_TIMEOUT_S):
            if not _intact(pte):
                _export(checkpoint or read_checkpoint(origin, recipe.window), identity, recipe, version, pte)
    return pte


def report_path(pte: Path) -> Path:
    return pte.with_suffix(".export-report.json")


def read_report(pte: Path) -> ExportReport:
    return ExportReport.model_validate_json(report_path(pte).read_bytes())


def describe_file(path: Path) -> ExportedFile:
    return ExportedFile(path=path.name, bytes=path.stat().st_size, sha256=remembered_sha256(path))


def _cache_path(source: ExportSource, recipe: Recipe, version: str) -> Path:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", source.id.rpartition("/")[2])[:96].strip("-.") or "model"
    key = sha256_json([source.model_dump(), recipe.model_dump(), version, EXPORTER_VERSION])
    window = str(recipe.window) if recipe.window % 1024 else f"{recipe.window // 1024}k"
    return cache_dir("exports") / f"{name}-{key[:12]}" / f"{name}-{recipe.quantization}-compact-{window}.pte"


def _intact(pte: Path) -> bool:
    if not pte.parent.exists():
        return False
    try:
        intact = all(describe_file(pte.with_name(file.path)) == file for file in read_report(pte).files)
    except (FileNotFoundError, ValidationError):
        intact = False
    if not intact:
        log.warning("The cached export %s no longer matches its report; exporting it again", pte.name)
    return intact


def _export(checkpoint: Checkpoint, source: ExportSource, recipe: Recipe, version: str, pte: Path) -> None:
    python = ensure_runtime(version).python
    log.info("Exporting %s to %s with ExecuTorch %s (once; this takes minutes)", source.id, pte.name, version)
    with replacing_folder(pte.parent) as draft:
        job = ExportJob(
            checkpoint=draft.with_name("checkpoint"),
            pte=draft / pte.name,
            bos_id=checkpoint.bos_id,
            eos_ids=checkpoint.eos_ids,
            **recipe.model_dump(),
        )
        if checkpoint.source.commit:
            log.info("  Fetching the weights")
        checkpoint.lay_out(job.checkpoint)
        outcome = run_exporter(python, job, draft.parent, Path(f"{pte.parent}.log"))
        check = judge(outcome, recipe.quantization)
        for name, text in checkpoint.companions.items():
            write_text(draft / name, text)
        report = ExportReport(
            source=source,
            toolchain=ExportVersions(execubench=__version__, exporter=EXPORTER_VERSION, **outcome.versions),
            recipe=recipe,
            files=[describe_file(draft / name) for name in (pte.name, *sorted(checkpoint.companions))],
            metadata=ExportMetadata.model_validate(outcome.metadata),
            check=check,
        )
        write_text(report_path(job.pte), report.model_dump_json(indent=2) + "\n")
    found = check.source
    log.info("  Passed: mean KL %.2g from the source, same top token at %.0f%%", found.mean_kl, 100 * found.top1)
    if warning := loss_warning(check, report.recipe.quantization):
        log.warning("%s", warning)


def run_exporter(python: Path, job: ExportJob, folder: Path, log_file: Path) -> ExportResult:
    """Run the exporter in its environment.

    ``folder`` is for the two processes' messages and the child's temporary files. The log stays after a failure.
    """
    (folder / export_job.JOB_FILE).write_bytes(job.model_dump_json().encode())
    (folder / export_job.STAGES_FILE).touch()
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
    with (
        log_file.open("wb") as output,
        child(python, "execubench.isolated.exporter", [folder], env=env, stdout=output) as process,
    ):
        failure = _follow(process, folder / export_job.STAGES_FILE)
    if (folder / export_job.REFUSAL_FILE).exists():
        raise NotExportableError((folder / export_job.REFUSAL_FILE).read_bytes().decode())
    if failure:
        raise ExecubenchError(f"The exporter {failure}. Its log is {log_file}, and ends:\n{log_tail(log_file)}")
    log_file.unlink()
    return ExportResult.model_validate_json((folder / export_job.OUTCOME_FILE).read_bytes())


def _follow(process: subprocess.Popen[bytes], stages_file: Path) -> str | None:
    """Log each stage as it begins. Return how the process failed, if it did."""
    started = last_line = time.monotonic()
    with stages_file.open() as stages:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_S)
            now = time.monotonic()
            if now - started > EXPORT_TIMEOUT_S:
                return f"was stopped after {EXPORT_TIMEOUT_S // 3600} hours"
            for line in stages.read().splitlines() or (["Still working"] if now - last_line >= HEARTBEAT_S else []):
                log.info("  [%d:%02d] %s", *divmod(now - started, 60), line)
                last_line = now
    return describe_exit(process.returncode) if process.returncode else None


def judge(outcome: ExportResult, quantization: Quantization) -> LogitCheck:
    """Judge an export. Return the check's record, if the file passes."""
    rounded = None
    if figures := outcome.rounded_source:
        reference = "the source model with the same rounded weights"
        rounded = _require_within(figures, ROUNDED_SOURCE_LIMITS, reference, "--quantization fp32")
    source = _require_within(outcome.source, SOURCE_LIMITS[quantization], "the source model", NEXT_TRY[quantization])
    return LogitCheck(positions=outcome.positions, tokens=outcome.tokens, source=source, rounded_source=rounded)


def loss_warning(check: LogitCheck, quantization: Quantization) -> str | None:
    """Say so if a file that passed is far enough from its source to give worse answers."""
    if check.source.mean_kl <= MAX_HARMLESS_KL:
        return None
    return (
        f"This export is {check.source.mean_kl:.2g} nats from its source, which can cost a small model many of its "
        f"right answers. {NEXT_TRY[quantization]} stays closer. `execubench run --reference` measures the loss."
    )


def _require_within(figures: Figures, limits: Limits, reference: str, next_try: str) -> LogitAgreement:
    agreement = LogitAgreement(**figures.model_dump(), limits=limits)
    if not agreement.passed:
        raise NotExportableError(
            f"The exported file's logits are too far from those of {reference}: mean KL {figures.mean_kl:.3g} "
            f"(at most {limits.max_mean_kl:g}), mean cosine {figures.mean_cosine:.6f} "
            f"(at least {limits.min_mean_cosine:g}). No file was kept. Try {next_try}."
        )
    return agreement


def export_to(out: Path, source: str, recipe: Recipe, runtime: str | None = None) -> Path:
    """Export as ``ensure_export`` does, and return a copy of the .pte in ``out``. No other file there is replaced."""
    if any((out / name).exists() for name in COMPANIONS):
        origin = find_source(source)
        with refusing(origin):
            _require_same_companions(out, read_checkpoint(origin, recipe.window).companions)
    out.mkdir(parents=True, exist_ok=True)
    pte = ensure_export(source, recipe, runtime)
    names = [file.path for file in read_report(pte).files]
    # Once more, as another export may have reached the folder in the meantime.
    _require_same_companions(out, {name: _text(pte.with_name(name)) for name in names if name in COMPANIONS})
    if (out / pte.name).exists() and not _same_bytes(out / pte.name, pte):
        raise ExecubenchError(
            f"{out / pte.name} is a different file. Remove it or choose another --out; the export is in the cache."
        )
    for name in (*reversed(names), report_path(pte).name):
        if not _same_bytes(out / name, pte.with_name(name)):
            with replacing(out / name) as draft:
                shutil.copyfile(pte.with_name(name), draft)
    return out / pte.name


def _require_same_companions(out: Path, companions: Mapping[str, str]) -> None:
    for name in COMPANIONS:
        if (out / name).exists() and _text(out / name) != companions.get(name):
            raise ExecubenchError(
                f"{out / name} is not this model's, and every .pte in a folder shares it. Choose another --out."
            )


def _text(path: Path) -> str:
    return read_user_text(path, TEXT_LIMIT_BYTES)


def _same_bytes(copy: Path, original: Path) -> bool:
    return copy.exists() and remembered_sha256(copy) == remembered_sha256(original)
