"""Within one set of results, a name stands for one .pte file with one .ptd file."""

from execubench.schemas.job import ModelIdentity


class ModelNames:
    def __init__(self) -> None:
        self._by_hashes: dict[tuple[str, str | None], str] = {}

    def of(self, model: ModelIdentity) -> str:
        """Return the first name that these files were seen under. Other files of that name get a hash added."""
        hashes = model.hashes
        if hashes not in self._by_hashes:
            self._by_hashes[hashes] = self._unused_name(model)
        return self._by_hashes[hashes]

    def _unused_name(self, model: ModelIdentity) -> str:
        if model.name not in self._by_hashes.values():
            return model.name
        name = f"{model.name}@{model.sha256[:8]}"
        return f"{name}+{model.data_sha256[:8]}" if model.data_sha256 else name


def is_name_of(label: str, model: ModelIdentity) -> bool:
    """Say whether a name in results is a model's own, with or without the hash that tells it from another's."""
    return _without_hash(label, model) == _without_hash(model.name, model)


def _without_hash(name: str, model: ModelIdentity) -> str:
    return name.removesuffix(f"+{(model.data_sha256 or '')[:8]}").removesuffix(f"@{model.sha256[:8]}")
