"""Copies an export out of the cache, and loses nothing that is already in the folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from execubench.common.files import read_user_text, replacing
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError
from execubench.models.export.cache import ensure_export, read_report, refusing, report_path
from execubench.models.export.checkpoint import COMPANIONS, TEXT_LIMIT_BYTES, read_checkpoint
from execubench.models.export.checkpoint_source import find_source
from execubench.schemas.export_report import Recipe


def export_to(out: Path, source: str, recipe: Recipe, runtime: str | None = None) -> Path:
    """Export as ``ensure_export`` does, and return a copy of the .pte in ``out``."""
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
    return copy.exists() and sha256_file(copy) == sha256_file(original)
