"""The transcribe workload: the user's recordings, how a Whisper-style export is called, and the scores.

The harness imports this module, so what needs numpy is imported where it is used.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from execubench.common.files import MIB, read_user_text
from execubench.common.hashing import sha256_json
from execubench.engines.requests import EncodeDecode
from execubench.errors import ExecubenchError, NotApplicableError, UnavailableError
from execubench.models.tensor_task import Signature
from execubench.models.tokenizer import Tokenizer
from execubench.pte.method import Method, Value
from execubench.pte.program import Program
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Decoding
from execubench.schemas.workload import Bucket, DatasetIdentity, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload
from execubench.workloads.rowfiles import csv_table
from execubench.workloads.selection import new_bucket, row_rank
from execubench.workloads.sources import input_files
from execubench.workloads.verdicts import Conversation, Explanation, ScoreDefinition, Tally, Unscored, Verdict

log = logging.getLogger(__name__)

AUDIO = (".flac", ".mp3", ".ogg", ".opus", ".wav")
MAX_TEXT_BYTES = 64 * MIB
TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence")
SPHINX_LINE = re.compile(r"\s*(?:<s>)?(?P<text>.*?)(?:</s>\s*)?\((?P<name>[^()]+)\)\s*")
LAYOUT = "Pass --data-dir DIR with recordings in it, such as NAME.wav, and the transcript of each in NAME.txt."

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
TIMES = ("real_time_factor", "encoder_ms", "decoder_ms", "decoder_step_ms")


@dataclass(frozen=True)
class Clip:
    file: Path
    transcript: str


def find_clips(folder: Path | None) -> dict[str, Clip]:
    """Return the clips below a folder, by their path from it."""
    recordings = input_files(folder, AUDIO) if folder else {}
    folders = dict.fromkeys(parent for file in recordings.values() for parent in (file.parent, folder) if parent)
    listed = {stem: text for each in folders for stem, text in _listed_transcripts(each)}
    clips = {}
    for name, file in recordings.items():
        own = next(filter(Path.is_file, map(file.with_suffix, (".txt", ".TXT"))), None)
        transcript = read_user_text(own, MAX_TEXT_BYTES) if own else listed.get(file.with_suffix(""))
        if transcript is not None:
            clips[name] = Clip(file, " ".join(transcript.split()))
    if not clips:
        raise UnavailableError(f"There is no recording with a transcript. {LAYOUT}")
    if lacking := sorted(recordings.keys() - clips.keys()):
        log.warning("Leaving out %d recordings that have no transcript, such as %s", len(lacking), lacking[0])
    if empty := [name for name, clip in clips.items() if not clip.transcript]:
        log.warning("%d recordings have an empty transcript, such as %s. They are only timed", len(empty), empty[0])
    return clips


def _listed_transcripts(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yield the transcripts in a folder's lists, each with its recording's path less the suffix."""
    for file in sorted(each for each in folder.iterdir() if each.is_file() and not each.name.startswith(".")):
        name = file.name.lower()
        if name == "metadata.csv":
            yield from _table(file)
        elif name.endswith(".trans.txt"):  # LibriSpeech's: NAME TEXT
            lines = (line.split(maxsplit=1) for line in read_user_text(file, MAX_TEXT_BYTES).splitlines())
            yield from ((folder / words[0], "".join(words[1:])) for words in lines if words)
        elif name.endswith("transcription"):  # CMU Sphinx's: <s> TEXT </s> (NAME)
            matches = map(SPHINX_LINE.fullmatch, read_user_text(file, MAX_TEXT_BYTES).splitlines())
            yield from ((folder / match["name"], match["text"]) for match in matches if match)


def _table(file: Path) -> Iterator[tuple[Path, str]]:
    """Read the metadata.csv of a Hugging Face audio folder."""
    table = csv_table(read_user_text(file, MAX_TEXT_BYTES), file, _is_header, "the columns file_name and transcription")
    column = next(name for name in TEXT_COLUMNS if name in table.header)
    for line, row in table.rows:
        if table.written[line].count(table.delimiter) < len(table.header) - 1:
            raise ExecubenchError(f"{file}:{line}: this row has fewer cells than the header has names. Fill it in.")
        yield (file.parent / row["file_name"].replace("\\", "/")).with_suffix(""), row[column]


def _is_header(names: Sequence[str]) -> bool:
    return "file_name" in names and any(name in names for name in TEXT_COLUMNS)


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
        raise ExecubenchError(f"{tokenizer.name} is not this model's tokenizer. Pass its source's with --tokenizer.")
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
    return sorted(whole | {tokenizer.encode(text)[0] for text in NON_SPEECH_STARTS})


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
        raise ExecubenchError(f"{tokenizer.name} lacks Whisper's <|{name}|>. Pass the source's with --tokenizer.")
    return token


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
