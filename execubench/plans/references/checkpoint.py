"""A checkpoint as a reference. transformers runs it in float32."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from execubench.common.hashing import sha256_file, sha256_json
from execubench.devices.host.cores import default_threads
from execubench.engines.checkpoint import CheckpointFiles, Transformers, loaded_checkpoint
from execubench.environments.executorch import ensure_runtime
from execubench.errors import ExecubenchError
from execubench.models.checkpoint import TOKENIZER, NotExportableError, find_source, read_json, weight_files
from execubench.models.reference import Logits, Passage, require_same_vocabulary
from execubench.models.resolve import ResolvedModel
from execubench.models.tokenizer import Tokenizer
from execubench.plans.references.base import ReferenceModel
from execubench.pte.llm import llm_metadata

PASSAGE_TIMEOUT_S = 3600
CONFIG = "config.json"


class CheckpointReference:
    def __init__(self, spelling: str) -> None:
        try:
            self._source = source = find_source(spelling)
            self._config = read_json(source, CONFIG)
            text_config = self._config.get("text_config") or self._config
            if not isinstance(text_config, dict) or not isinstance(text_config.get("vocab_size"), int):
                raise NotExportableError(
                    f"It has no {CONFIG} with a vocab_size. Name a checkpoint's folder, or a .pte."
                )
            self._weights, self._index = weight_files(source)
        except NotExportableError as error:
            raise ExecubenchError(f"{spelling} can't be the reference. {error}") from None
        self.name = f"{source.id}@{source.commit}" if source.commit else source.id
        self.identity = sha256_json(source.commit or [self._config, list(self._weight_hashes.values())])
        self.vocabulary: int = text_config["vocab_size"]
        self.window: int | None = text_config.get("max_position_embeddings")
        self.tokenizer = Tokenizer(source.get(TOKENIZER)) if TOKENIZER in source.names else None

    def logits(self, passages: Sequence[Passage]) -> Iterator[Sequence[Logits]]:
        with (
            tempfile.TemporaryDirectory(prefix="execubench-reference-") as folder,
            loaded_checkpoint(self._files(), ensure_runtime().python, None) as (channel, _),
        ):
            file = Path(folder, "logits.npy")
            for passage in passages:
                channel.call({"command": "logits", **vars(passage), "file": str(file)}, PASSAGE_TIMEOUT_S)
                yield np.load(file)

    def as_model(self, export: ResolvedModel) -> ReferenceModel:
        """Return it as a model with an export's tokenizer, template, window and end tokens."""
        assert export.tokenizer
        require_same_vocabulary(self, export.vocabulary, export.tokenizer)
        files = self._files()
        name = f"{self._source.id.rpartition('/')[2]} (source)"
        facts = {
            "name": name,
            "origin": f"checkpoint {self.name}",
            "sha256": self.identity,
            "bytes": sum(path.stat().st_size for path in files.weights.values()),
            "data_sha256": None,
            "data_bytes": 0,
            "backends": [],
            "memory": None,
            "kv_cache": "own",
        }
        metadata = llm_metadata(export.program, export.files.pte.name)
        end_tokens = sorted(export.tokenizer.end_ids(metadata, export.files.chat_template))
        engine = Transformers(ensure_runtime(), files, end_tokens, default_threads(), self._weight_hashes)
        return ReferenceModel(export.identity.model_copy(update=facts), replace(export.files, name=name), engine)

    @cached_property
    def _weight_hashes(self) -> dict[str, str]:
        return {name: sha256_file(self._source.get(name)) for name in self._weights}

    def _files(self) -> CheckpointFiles:
        weights = {name: self._source.get(name) for name in self._weights}
        return CheckpointFiles({CONFIG: json.dumps(self._config), **self._index}, weights)
