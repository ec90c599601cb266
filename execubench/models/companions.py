"""The files that lie beside a local .pte."""

from pathlib import Path

# In the order in which they are looked for.
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model")


def companion(pte: Path, name: str) -> Path | None:
    """Find a file beside a model, in any letter case, and first with the model's own name before it."""
    # The Hub's layout keeps the tokenizer above the backend's folder.
    above = [pte.parent.parent] if name in TOKENIZERS else []
    places = [(pte.parent, f"{pte.stem}.{name}"), *((folder, name) for folder in (pte.parent, *above))]
    found = (path for folder, wanted in places for path in folder.glob("*") if path.name.lower() == wanted.lower())
    return next(filter(Path.is_file, found), None)
