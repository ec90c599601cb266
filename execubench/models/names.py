"""Within one set of results, a name stands for one file."""

from execubench.schemas.job import ModelIdentity


class ModelNames:
    def __init__(self) -> None:
        self._by_hash: dict[str, str] = {}

    def of(self, model: ModelIdentity) -> str:
        """A file keeps the first name that it was seen under, and another file of that name gets its hash added."""
        taken = model.name in self._by_hash.values()
        return self._by_hash.setdefault(model.sha256, f"{model.name}@{model.sha256[:8]}" if taken else model.name)
