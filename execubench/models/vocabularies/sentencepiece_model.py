"""SentencePiece's tokenizer.model, as Llama 2, Gemma and early Mistral models have it."""

from sentencepiece import SentencePieceProcessor

from execubench.models.vocabularies.base import SplittingVocabulary

# A model spells these as ordinary text, and still ends its turn with them.
TURN_MARKS = ("<start_of_turn>", "<end_of_turn>")


class SentencePieceVocabulary(SplittingVocabulary):
    def __init__(self, data: bytes) -> None:
        self._inner = inner = SentencePieceProcessor(model_proto=data)
        self.size = self.ordinary_size = inner.get_piece_size()
        self.start_ids = [inner.bos_id()] if inner.bos_id() >= 0 else []
        special = [each for each in range(self.size) if inner.is_control(each) or inner.is_unknown(each)]
        special += map(inner.piece_to_id, TURN_MARKS)
        super().__init__({inner.id_to_piece(each): each for each in special})

    def _encode_ordinary(self, text: str) -> list[int]:
        return list(self._inner.encode(text))

    def _ordinary_ends(self, text: str) -> list[int]:
        return [end for _, end in self._inner.encode(text, return_type="offset_mapping")["offsets"]]

    def _decode_ordinary(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids))
