"""Exports a Llama-architecture checkpoint into the cache, once."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from execubench import __version__
from execubench.common.files import exclusive, write_text
from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import cache_dir
from execubench.environments.executorch import ensure_runtime, pinned_version
from execubench.models.export.check import judge, loss_warning
from execubench.models.export.checkpoint import Checkpoint, read_checkpoint
from execubench.models.export.checkpoint_config import NotExportableError
from execubench.models.export.checkpoint_source import Source, find_source
from execubench.models.export.job import ExportJob
from execubench.models.export.process import EXPORT_TIMEOUT_S, run_exporter
from execubench.schemas.export_report import (
    ExportedFile,
    ExportMetadata,
    ExportReport,
    ExportSource,
    ExportVersions,
    Recipe,
)

log = logging.getLogger(__name__)

# Raise it with any change that gives another file for the same source and recipe.
EXPORTER_VERSION = 1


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
        pte = _place(identity, recipe, version)
        with exclusive(Path(f"{pte.parent}.lock"), f"exporting {origin.id}", EXPORT_TIMEOUT_S):
            if not _intact(pte):
                _export(checkpoint or read_checkpoint(origin, recipe.window), identity, recipe, version, pte)
    return pte


def report_path(pte: Path) -> Path:
    return pte.with_suffix(".export-report.json")


def read_report(pte: Path) -> ExportReport:
    return ExportReport.model_validate_json(report_path(pte).read_bytes())


def describe_file(path: Path) -> ExportedFile:
    return ExportedFile(path=path.name, bytes=path.stat().st_size, sha256=sha256_file(path))


@contextmanager
def refusing(source: Source) -> Iterator[None]:
    """Put the checkpoint's name before the reason for a refusal."""
    try:
        yield
    except NotExportableError as error:
        raise NotExportableError(f"Can't export {source.id}. {error}") from None


def _place(source: ExportSource, recipe: Recipe, version: str) -> Path:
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
    with _staged(pte.parent) as draft:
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


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yield a draft of ``folder`` inside a scratch folder. The next attempt clears what a killed one left."""
    scratch = folder.with_name(f".{folder.name}.part")
    shutil.rmtree(scratch, ignore_errors=True)
    draft = scratch / "export"
    try:
        draft.mkdir(parents=True)
        yield draft
        if folder.exists():
            folder.rename(scratch / "damaged")
        draft.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
