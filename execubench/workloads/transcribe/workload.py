"""The transcribe workload. The harness imports this module, so what needs numpy is imported where it is used."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from execubench.common.hashing import sha256_json
from execubench.engines.base import EncodeDecode
from execubench.errors import ExecubenchError
from execubench.models.tensor_task import Signature
from execubench.pte.method import Value
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Decoding
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    Explanation,
    ScoreDefinition,
    Session,
    Subject,
    Tally,
    Unscored,
    Verdict,
    Workload,
)
from execubench.workloads.selection import new_bucket, row_rank
from execubench.workloads.transcribe.clips import find_clips
from execubench.workloads.transcribe.whisper import ENGLISH, read_whisper

NAME = "transcribe"
BUCKET = "all"
# Half of Whisper's positions, which is its own limit.
MAX_TOKENS = 224
# Written without spaces, so that Whisper's authors count errors by character.
UNSPACED_LANGUAGES = ("ja", "lo", "my", "th", "yue", "zh")
TIMES = ("real_time_factor", "encoder_ms", "decoder_ms", "decoder_step_ms")


class Transcribe(Workload):
    modality = "tensor_to_text"
    settings = frozenset({"max_tokens", "language"})
    scores = {
        "wer": ScoreDefinition(
            "words substituted, deleted or inserted / words of the transcripts, after Whisper's normaliser",
            "lower",
            "rate",
        ),
        "real_time_factor": ScoreDefinition(
            "seconds of the encoder and the decoder / seconds of sound", "lower", "ratio"
        ),
        "encoder_ms": ScoreDefinition("decoding.encoder_ms / clips", "lower", "ms"),
        "decoder_ms": ScoreDefinition("(decoding.first_token_ms + decoding.other_tokens_ms) / clips", "lower", "ms"),
        "decoder_step_ms": ScoreDefinition("decoding.other_tokens_ms / (decoding.sampled_tokens - 1)", "lower", "ms"),
    }
    also_shown = TIMES

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        assert subject.program
        language = entry.language or ENGLISH
        whisper = read_whisper(subject.program, subject.tokenizer, language)
        own_folder = subject.data_dir and subject.data_dir / NAME
        clips = find_clips(own_folder if own_folder and own_folder.is_dir() else subject.data_dir)
        cap = min(entry.max_tokens or MAX_TOKENS, whisper.positions - len(whisper.prompt))
        request = {
            "method": whisper.decoder.name,
            "encoder": whisper.encoder.name,
            "language": language,
            "prompt": whisper.prompt,
            "end_token": whisper.end_token,
            "banned": _as_ranges(whisper.banned),
            "banned_first": whisper.banned_first,
        }
        rows = []
        for name in sorted(clips, key=lambda name: row_rank(name, subject.seed))[: entry.rows]:
            clip = clips[name]
            # For the cost model: the encoder, and the decoder once for each token.
            executions = 1 + len(whisper.prompt) + min(cap, 2 * len(subject.tokenizer.encode(clip.transcript)))
            data = _sound(clip.file, whisper.encoder.inputs[0]) | {"transcript": clip.transcript}
            rows.append(Row(id=name, bucket=BUCKET, data=request | data | {"executions": executions}))
        contents = sha256_json({row.id: [row.data["inputs"], row.data["transcript"]] for row in rows})
        dataset = DatasetIdentity(name=NAME, sha256=contents, origin="the user's files", licence="unknown")
        bucket = new_bucket(BUCKET, cap, request, dataset).model_copy(update={"modality": self.modality})
        return WorkloadSpec(name=NAME, uses_chat_template=False, buckets=[bucket], rows=rows)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        data = row.data
        request = EncodeDecode(
            encoder=data["encoder"],
            inputs=[Signature(**each) for each in data["inputs"]],
            prompt=data["prompt"],
            max_tokens=bucket.max_tokens,
            end_token=data["end_token"],
            banned=[token for first, last in data["banned"] for token in range(first, last + 1)],
            banned_first=data["banned_first"],
        )
        session.ask(request)

    def explain(self, conversation: Conversation, detail: str | None) -> Explanation:
        return Explanation([conversation.row.data["transcript"]], detail)

    def verdict(self, conversation: Conversation) -> Verdict:
        """Score a clip. One whose request failed has lost all its words."""
        import jiwer

        data = conversation.row.data
        reply = (conversation.reply() or "").strip()
        expected = _words(data["transcript"], data["language"])
        found = jiwer.process_words(" ".join(expected), " ".join(_words(reply, data["language"])))
        errors = found.substitutions + found.deletions + found.insertions
        wer = Tally(errors, len(expected)) if expected else Unscored("No transcript has a word.")
        decoding = conversation.exchanges[0].decoding if conversation.exchanges else None
        times = (
            _times(decoding, data["seconds"]) if decoding else dict.fromkeys(TIMES, Unscored("No request succeeded."))
        )
        return Verdict({"wer": wer, **times}, f"{errors} of {len(expected)} words wrong")


def _sound(file: Path, features: Value) -> dict[str, Any]:
    """Return a recording's length, and its spectrogram as the encoder's input."""
    from execubench.models.arrays import as_bytes
    from execubench.models.tensor_inputs import kept_input
    from execubench.workloads.transcribe.features import SAMPLE_RATE, log_mel, read_samples

    _, bins, frames = features.shape
    if features.dtype not in ("float32", "float16", "bfloat16"):
        raise ExecubenchError(f"The encoder takes {features}. Export it in float32, float16 or bfloat16.")
    samples = read_samples(file, frames)
    signature = kept_input(as_bytes(features.dtype, log_mel(samples, bins, frames)), features, features.shape)
    return {"inputs": [signature.as_input_data()], "seconds": len(samples) / SAMPLE_RATE}


def _as_ranges(tokens: Sequence[int]) -> list[list[int]]:
    """Return the first and the last of each run of tokens, since every row holds them."""
    ranges: list[list[int]] = []
    for token in tokens:
        if ranges and ranges[-1][1] == token - 1:
            ranges[-1][1] = token
        else:
            ranges.append([token, token])
    return ranges


def _times(decoding: Decoding, seconds: float) -> dict[str, Tally | Unscored]:
    steps = decoding.sampled_tokens - 1
    return {
        "real_time_factor": Tally(decoding.total_ms / 1000, seconds),
        "encoder_ms": Tally(decoding.encoder_ms),
        "decoder_ms": Tally(decoding.first_token_ms + decoding.other_tokens_ms),
        "decoder_step_ms": Tally(decoding.other_tokens_ms, steps) if steps else Unscored("No text has two tokens."),
    }


def _words(text: str, language: str) -> list[str]:
    words = _normaliser(language == ENGLISH)(text).split()
    return list("".join(words)) if language in UNSPACED_LANGUAGES else words


@cache
def _normaliser(is_english: bool) -> Callable[[str], str]:
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    normalise: Callable[[str], str] = EnglishTextNormalizer() if is_english else BasicTextNormalizer()
    return normalise
