"""The user's recordings, each with its transcript."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError, UnavailableError
from execubench.workloads.rowfiles import csv_table
from execubench.workloads.sources import input_files

log = logging.getLogger(__name__)

AUDIO = (".flac", ".mp3", ".ogg", ".opus", ".wav")
MAX_TEXT_BYTES = 64 * MIB
TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence")
SPHINX_LINE = re.compile(r"\s*(?:<s>)?(?P<text>.*?)(?:</s>\s*)?\((?P<name>[^()]+)\)\s*")
LAYOUT = "Pass --data-dir DIR with recordings in it, such as NAME.wav, and the transcript of each in NAME.txt."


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
