"""The files that lie beside a local .pte."""

from pathlib import Path


def companion(pte: Path, name: str) -> Path | None:
    """In any letter case, and first with the model's own name before it."""
    # The Hub's layout keeps the tokenizer above the backend's folder.
    above = [pte.parent.parent] if name == "tokenizer.json" else []
    places = [(pte.parent, f"{pte.stem}.{name}"), *((folder, name) for folder in (pte.parent, *above))]
    found = (path for folder, wanted in places for path in folder.glob("*") if path.name.lower() == wanted.lower())
    return next(filter(Path.is_file, found), None)
