"""Mistral's tekken.json."""

import tempfile
from pathlib import Path

from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from execubench.models.vocabularies.base import SplittingVocabulary, character_ends


class TekkenVocabulary(SplittingVocabulary):
    def __init__(self, text: str) -> None:
        # The library reads only a file, and only plain UTF-8.
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "tekken.json")
            file.write_text(text, encoding="utf-8")
            self._inner = inner = Tekkenizer.from_file(file)
        self.size = self.ordinary_size = inner.n_words
        self.start_ids = [inner.bos_id]
        super().__init__({inner.id_to_piece(each): each for each in range(inner.num_special_tokens)})

    def _encode_ordinary(self, text: str) -> list[int]:
        return list(self._inner.encode(text, bos=False, eos=False))

    def _ordinary_ends(self, text: str) -> list[int]:
        return character_ends([self._inner.id_to_byte_piece(each) for each in self._encode_ordinary(text)])

    def _decode_ordinary(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids))
