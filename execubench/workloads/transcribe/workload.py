"""The transcribe workload: the user's recordings, how a Whisper-style export is called, and the scores.

The harness imports this module, so what needs numpy is imported where it is used.
"""

import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from execubench.common.hashing import sha256_json
from execubench.engines.requests import EncodeDecode, Generate
from execubench.engines.timing import NS_PER_MS, monotonic_stages
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.media.processor import TRANSCRIBE
from execubench.models.tensor_task import Signature
from execubench.models.tokenizer import Tokenizer
from execubench.options import Option
from execubench.pte.llm import is_llm
from execubench.pte.method import Method, Value
from execubench.pte.program import Program
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Decoding, Exchange
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload
from execubench.workloads.selection import eligible, new_bucket, row_rank, workload_spec
from execubench.workloads.transcribe.clips import find_clips
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict

# Whisper's decoder has so many positions, whatever the export's cache holds.
MAX_POSITIONS = 448
ENGLISH = "en"
ENGLISH_ONLY_VOCABULARY = 51_864
# Whisper's own decoding rules these out, so that it writes no speaker tags, notes on sounds or music.
NON_SPEECH = [
    *'"#()*+/:;<=>@[\\]^_`{|}~「」『』',
    *"<< >> <<< >>> -- --- -( -[ (' (\" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪".split(),  # noqa: SIM905
]
# These, it rules out by their first token.
NON_SPEECH_STARTS = [" -", " '", *(space + sign for sign in "♩♪♫♬♭♮♯" for space in ("", " "))]

NAME = "transcribe"
BUCKET = "all"
# Half of Whisper's positions, which is its own limit.
MAX_TOKENS = 224
# Written without spaces, so that Whisper's authors count errors by character.
UNSPACED_LANGUAGES = ("ja", "lo", "my", "th", "yue", "zh")
# From Hebrew to the end of Asia's scripts. The marks of Latin, Greek and Cyrillic letters lie before.
MARKED_SCRIPTS = range(0x0590, 0x1D00)
PRIVATE_USE = 0xF0000
TIMES = ("real_time_factor", "encoder_ms", "decoder_ms", "decoder_step_ms")


@dataclass(frozen=True)
class Whisper:
    encoder: Method
    decoder: Method
    positions: int
    prompt: list[int]
    end_token: int
    banned: list[int]
    banned_first: list[int]


def read_whisper(program: Program, tokenizer: Tokenizer, language: str) -> Whisper:
    encoder, decoder = find_methods(program)
    vocabulary = decoder.outputs[0].shape[-1]
    steering = ["startoftranscript", language, "transcribe", "notimestamps"]
    if vocabulary == ENGLISH_ONLY_VOCABULARY:
        if language != ENGLISH:
            raise NotApplicableError("The model knows only English. Use a multilingual one.")
        steering = ["startoftranscript", "notimestamps"]
    start = _special(tokenizer, steering[0])
    if start != (program.number("decoder_start_token_id") or start) or tokenizer.token(vocabulary) is not None:
        raise ExecubenchError(
            f"{tokenizer.name} is not this model's tokenizer. Pass its source's with {Option.TOKENIZER}."
        )
    if len(steering) > 2 and tokenizer.token_id(f"<|{language}|>") is None:
        raise ExecubenchError(f"The model has no language {language!r}. Give a code such as en, de or ja.")
    end_token = _special(tokenizer, "endoftext")
    return Whisper(
        encoder=encoder,
        decoder=decoder,
        positions=min(MAX_POSITIONS, decoder.kv_cache.tokens or MAX_POSITIONS) if decoder.kv_cache else MAX_POSITIONS,
        prompt=[_special(tokenizer, name) for name in steering],
        end_token=end_token,
        # All that follow the end token steer the decoder, or are timestamps.
        banned=[*non_speech_tokens(tokenizer), *range(end_token + 1, vocabulary)],
        banned_first=[*tokenizer.encode(" "), end_token],
    )


def find_methods(program: Program) -> tuple[Method, Method]:
    """Return the encoder and the decoder, which are known by their signatures."""
    for encoder in filter(_is_encoder, program.methods.values()):
        for decoder in program.methods.values():
            if _is_decoder_of(decoder, encoder):
                return encoder, decoder
    raise NotApplicableError(
        "The model has no encoder of a spectrogram with a decoder of one token, that encoder's output and a position. "
        "Export it with `optimum-cli export executorch --task automatic-speech-recognition`."
    )


def non_speech_tokens(tokenizer: Tokenizer) -> list[int]:
    spellings = (tokenizer.encode(space + sign) for sign in NON_SPEECH for space in ("", " "))
    whole = {tokens[0] for tokens in spellings if len(tokens) == 1}
    starts = {tokenizer.encode(text)[0] for text in NON_SPEECH_STARTS}
    # A small vocabulary spells those with a bare space first, and words need that.
    return sorted((whole | starts) - {*tokenizer.encode(" ")})


def _is_encoder(method: Method) -> bool:
    if len(method.inputs) != 1 or not method.outputs:
        return False
    (features,) = method.inputs
    return "float" in str(features.dtype) and len(features.shape) == 3 and features.shape[0] == 1


def _is_decoder_of(method: Method, encoder: Method) -> bool:
    if len(method.inputs) != 3 or not method.outputs:
        return False
    token, context, position = method.inputs
    takes_integers = {token.dtype, position.dtype} <= {"int32", "int64"}
    return takes_integers and (context.dtype, context.shape) == (encoder.outputs[0].dtype, encoder.outputs[0].shape)


def _special(tokenizer: Tokenizer, name: str) -> int:
    token = tokenizer.token_id(f"<|{name}|>")
    if token is None:
        raise ExecubenchError(
            f"{tokenizer.name} lacks Whisper's <|{name}|>. Pass the source's with {Option.TOKENIZER}."
        )
    return token


class Transcribe(Workload):
    modality = "tensor_to_text"
    settings = frozenset({"max_tokens", "language"})
    scores = {
        "wer": ScoreDefinition(
            "words substituted, deleted or inserted / words of the transcripts, after Whisper's normaliser, "
            "with vowel signs and other marks kept",
            "lower",
            "rate",
        ),
        "wer_whisper": ScoreDefinition(
            "wer after Whisper's normaliser as it is, which takes marks out", "lower", "rate", or_else="wer"
        ),
        "real_time_factor": ScoreDefinition(
            "seconds of the encoder and the decoder / seconds of sound", "lower", "ratio"
        ),
        "encoder_ms": ScoreDefinition("decoding.encoder_ms / clips", "lower", "ms"),
        "decoder_ms": ScoreDefinition("(decoding.first_token_ms + decoding.other_tokens_ms) / clips", "lower", "ms"),
        "decoder_step_ms": ScoreDefinition("decoding.other_tokens_ms / (decoding.sampled_tokens - 1)", "lower", "ms"),
    }
    also_shown = ("wer_whisper", *TIMES)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        assert subject.program
        language = entry.language or ENGLISH
        if is_llm(subject.program):
            return _plan_for_an_llm(entry, subject, language)
        whisper = read_whisper(subject.program, subject.tokenizer, language)
        clips = find_clips(subject.data_dir)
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
        if row.media:
            session.ask(_transcription(row, bucket))
            return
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

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        """Score the clips. Whisper's own figure is given for all of them if it differs for any."""
        ours, whispers = ([_errors(each, keeps_marks) for each in conversations] for keeps_marks in (True, False))
        differs = ours != whispers
        return [
            Verdict(
                {"wer": _rate(own), **({"wer_whisper": _rate(whisper)} if differs else {}), **_times(conversation)},
                f"{own.hits} of {own.of} words wrong",
            )
            for conversation, own, whisper in zip(conversations, ours, whispers, strict=True)
        ]


def _plan_for_an_llm(entry: WorkloadEntry, subject: Subject, language: str) -> WorkloadSpec:
    assert subject.files
    subject.files.require_processor("audio")
    if TRANSCRIBE not in subject.require_template().source:
        raise NotApplicableError(f"The chat template can't ask for a transcript with {TRANSCRIBE}. Leave it out.")
    clips = find_clips(subject.data_dir)
    rows = []
    for name in sorted(clips, key=lambda name: row_rank(name, subject.seed))[: entry.rows]:
        data = subject.media("audio", [clips[name].file])
        data |= {"transcript": clips[name].transcript, "language": language}
        rows.append(Row(id=name, bucket=BUCKET, data=data | {"seconds": data["media"][0]["seconds"]}))
    contents = sha256_json({row.id: [row.media, row.data["transcript"]] for row in rows})
    dataset = DatasetIdentity(name=NAME, sha256=contents, origin="the user's files", licence="unknown")
    bucket = new_bucket(BUCKET, entry.max_tokens or MAX_TOKENS, language, dataset)
    bucket = bucket.model_copy(update={"modality": "sound_to_text"})
    return workload_spec(NAME, [eligible(bucket, rows, _transcription, subject)])


def _transcription(row: Row, bucket: Bucket) -> Generate:
    return Generate([{"role": "user", "content": [*row.media], "transcribe": row.data["language"]}], bucket.max_tokens)


def _decoding(exchange: Exchange) -> Decoding | None:
    """Return the stages of a request. An LLM's follow from its clock readings."""
    stages, encoder_ns = monotonic_stages(exchange), exchange.engine_stats.get("encoder_ns")
    if not (stages and isinstance(encoder_ns, int) and exchange.sampled_tokens and exchange.status == "ok"):
        return exchange.decoding
    return Decoding(
        encoder_ms=encoder_ns / NS_PER_MS,
        first_token_ms=stages.prefill_ms - encoder_ns / NS_PER_MS,
        other_tokens_ms=stages.decode_ms,
        sampled_tokens=exchange.sampled_tokens,
    )


def _sound(file: Path, features: Value) -> dict[str, Any]:
    """Return a recording's length, and its spectrogram as the encoder's input."""
    from execubench.models.arrays import as_bytes, kept_input
    from execubench.models.media.spectrogram import SAMPLE_RATE, log_mel, read_samples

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


def _times(conversation: Conversation) -> dict[str, Tally | Unscored]:
    decoding = _decoding(conversation.exchanges[0]) if conversation.exchanges else None
    if decoding is None:
        return dict.fromkeys(TIMES, Unscored("No request succeeded."))
    steps = decoding.sampled_tokens - 1
    return {
        "real_time_factor": Tally(decoding.total_ms / 1000, conversation.row.data["seconds"]),
        "encoder_ms": Tally(decoding.encoder_ms),
        "decoder_ms": Tally(decoding.first_token_ms + decoding.other_tokens_ms),
        "decoder_step_ms": Tally(decoding.other_tokens_ms, steps) if steps else Unscored("No text has two tokens."),
    }


def _errors(conversation: Conversation, keeps_marks: bool) -> Tally:
    """Count a clip's wrong words. One whose request failed has lost them all."""
    import jiwer

    data = conversation.row.data
    expected, heard = (
        _words(each, data["language"], keeps_marks) for each in (data["transcript"], conversation.reply() or "")
    )
    found = jiwer.process_words(" ".join(expected), " ".join(heard))
    return Tally(found.substitutions + found.deletions + found.insertions, len(expected))


def _rate(errors: Tally) -> Tally | Unscored:
    return errors if errors.of else Unscored("No transcript has a word.")


def _words(text: str, language: str, keeps_marks: bool) -> list[str]:
    words = _normaliser(language == ENGLISH, keeps_marks)(text.strip()).split()
    return list("".join(words)) if language in UNSPACED_LANGUAGES else words


@cache
def _normaliser(is_english: bool, keeps_marks: bool) -> Callable[[str], str]:
    from whisper_normalizer.basic import BasicTextNormalizer
    from whisper_normalizer.english import EnglishTextNormalizer

    normalise: Callable[[str], str] = (
        EnglishTextNormalizer() if is_english else BasicTextNormalizer(preserve_marks=keeps_marks)
    )
    if not (is_english and keeps_marks):
        return normalise
    # English may have words of other scripts. Its normaliser has no such option, but leaves private characters alone.
    hidden = {code: PRIVATE_USE + code for code in MARKED_SCRIPTS if unicodedata.category(chr(code)).startswith("M")}
    return lambda text: normalise(unicodedata.normalize("NFC", text).translate(hidden))
