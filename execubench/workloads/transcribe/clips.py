"""Pairs the recordings in a folder with their transcripts. Every file is used, or counted with the reason."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError, UnavailableError
from execubench.options import Option
from execubench.workloads.rowfiles import RowTable, field_text, first_shifted_line, read_rows
from execubench.workloads.sources import data_files, first_few, warn_left_out

log = logging.getLogger(__name__)

OWN_FOLDER = "transcribe"
AUDIO = (".flac", ".mp3", ".ogg", ".opus", ".wav")
OTHER_AUDIO = (".3gp", ".aac", ".aif", ".aiff", ".amr", ".caf", ".m4a", ".mov", ".mp4", ".sph", ".webm", ".wma")
TABLES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.xlsx")
MAX_TEXT_BYTES = 64 * MIB
TEXT_COLUMNS = ("transcription", "transcript", "text", "sentence")
WANTED = "the columns file_name and transcription"
SPHINX_LINE = re.compile(r"\s*(?:<s>)?(?P<text>.*?)(?:</s>\s*)?\((?P<name>[^()]+)\)\s*")
UNREADABLE = "not WAV, FLAC, MP3, Ogg or Opus. Convert such a file to one of these"


@dataclass(frozen=True)
class Clip:
    file: Path
    transcript: str


@dataclass(frozen=True)
class _Entry:
    """A line of a list of transcripts."""

    file: Path
    line: int
    name: str
    """The recording's, from the list's folder. It may lack the suffix."""
    text: str

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def recording(self) -> Path:
        return Path(os.path.normpath(self.file.parent / self.name.replace("\\", "/")))


def find_clips(data_dir: Path | None) -> dict[str, Clip]:
    """Return the clips below a data folder, or below its folder `transcribe`, by their path from there."""
    if data_dir is None:
        raise _no_recording()
    folder = _chosen_folder(data_dir.resolve())
    files = data_files(folder)
    lists = {file: list(read(file)) for file in files.values() if (read := _list_reader(file))}
    listed, missing = _match([entry for entries in lists.values() for entry in entries], list(files.values()))
    texts = {_folded(file.with_suffix("")): file for file in files.values() if file.suffix.lower() == ".txt"}
    used = set(lists)
    clips = {}
    for name, file in files.items():
        if not _is_readable(file):
            continue
        own = (
            file.with_suffix(".txt") if file.with_suffix(".txt").exists() else texts.get(_folded(file.with_suffix("")))
        )
        if own:
            clips[name] = Clip(file, _tidy(read_user_text(own, MAX_TEXT_BYTES)))
            used |= {file, own}
        elif file in listed:
            clips[name] = Clip(file, listed[file].text)
            used.add(file)
    warn_left_out(folder, {name: _why_unused(file) for name, file in files.items() if file not in used})
    if missing:
        raise ExecubenchError(
            f"{missing[0].where}: {folder} lacks {len(missing):,} of the recordings that are listed "
            f"({first_few([entry.name for entry in missing])}). Restore each, or take its line out."
        )
    if not clips:
        raise _no_recording()
    _warn_of_transcripts(clips, listed)
    return clips


def _chosen_folder(data_dir: Path) -> Path:
    own = data_dir / OWN_FOLDER
    if not own.is_dir():
        return data_dir
    beside = [name for name, file in data_files(data_dir).items() if _is_sound(file) and own not in file.parents]
    warn_left_out(data_dir, dict.fromkeys(beside, f"only the recordings in its folder {OWN_FOLDER} are read"))
    return own


def _is_readable(file: Path) -> bool:
    return file.suffix.lower() in AUDIO


def _is_sound(file: Path) -> bool:
    return file.suffix.lower() in AUDIO + OTHER_AUDIO


def _why_unused(file: Path) -> str:
    if _is_readable(file):
        return "no transcript was found"
    return "no recording that is read has its name" if file.suffix.lower() == ".txt" else UNREADABLE


def _warn_of_transcripts(clips: Mapping[str, Clip], listed: Mapping[Path, _Entry]) -> None:
    if empty := [name for name, clip in clips.items() if not clip.transcript]:
        log.warning("%d recordings have an empty transcript, such as %s. They are only timed", len(empty), empty[0])
    if other := [
        name for name, clip in clips.items() if clip.file in listed and listed[clip.file].text != clip.transcript
    ]:
        log.warning("A list has another transcript for %s. The .txt file of each is used", first_few(other))


def _folded(path: Path) -> str:
    """Spell a path so that it equals those that are the same file on macOS or Windows."""
    return unicodedata.normalize("NFC", str(path)).casefold()


def _tidy(text: str) -> str:
    return " ".join(text.split())


def _match(entries: Sequence[_Entry], files: Sequence[Path]) -> tuple[dict[Path, _Entry], list[_Entry]]:
    """Return the entry of each listed recording, and the entries that have no file.

    A name that is not a recording's stands for one that differs in its suffix and is not listed itself.
    """
    known = set(files)
    by_name = {_folded(file): file for file in files}
    named = [
        (each, each.recording if each.recording in known else by_name.get(_folded(each.recording))) for each in entries
    ]
    taken = {exact for _, exact in named}
    by_stem = defaultdict(list)
    for file in files:
        if _is_sound(file) and file not in taken:
            by_stem[_folded(file.with_suffix(""))].append(file)
    listed: dict[Path, _Entry] = {}
    missing = []
    for entry, exact in named:
        stem = entry.recording.with_suffix("") if _is_sound(entry.recording) else entry.recording
        found = [exact] if exact and _is_readable(exact) else by_stem[_folded(stem)]
        if not (exact or found):
            missing.append(entry)
        for each in found:
            if (first := listed.setdefault(each, entry)).text != entry.text:
                raise ExecubenchError(f"{entry.where}: {each.name} has another transcript at {first.where}. Keep one.")
    return listed, missing


def _list_reader(file: Path) -> Callable[[Path], Iterator[_Entry]] | None:
    name = file.name.lower()
    if name in TABLES:
        return _table
    if name.endswith(".trans.txt"):
        return _librispeech
    return _sphinx if name.endswith("transcription") else None


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    return ((n, line) for n, line in enumerate(read_user_text(file, MAX_TEXT_BYTES).split("\n"), 1) if line.strip())


def _librispeech(file: Path) -> Iterator[_Entry]:
    for number, line in _lines(file):
        name, *words = line.split()
        yield _Entry(file, number, name, " ".join(words))


def _sphinx(file: Path) -> Iterator[_Entry]:
    for number, line in _lines(file):
        if not (match := SPHINX_LINE.fullmatch(line)):
            raise ExecubenchError(f"{file}:{number}: this line has no name at its end. Write it as: TEXT (NAME)")
        yield _Entry(file, number, match["name"], _tidy(match["text"]))


def _table(file: Path) -> Iterator[_Entry]:
    """Read the metadata of a Hugging Face audio folder."""
    table = read_rows(file, MAX_TEXT_BYTES, _is_header, WANTED)
    rows = table.rows if isinstance(table, RowTable) else table
    if not rows:
        return
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    if not _is_header(names):
        raise ExecubenchError(f"{file} has the fields {first_few(names) or '(none)'}. It needs {WANTED}.")
    column = next(name for name in TEXT_COLUMNS if name in names)
    if unused := [name for name in names if name not in ("file_name", column)]:
        log.warning("%s: not used: %s", file.name, ", ".join(unused[:20]))
    if isinstance(table, RowTable) and table.delimiter:
        _refuse_moved_cells(table, column, file)
    for line, row in rows:
        try:
            name, text = field_text(row.get("file_name"), "file_name"), field_text(row.get(column), column)
        except ValueError as error:
            raise ExecubenchError(f"{file}:{line}: {error}.") from None
        if not name:
            raise ExecubenchError(f"{file}:{line}: this row has no file_name. Fill it in, or remove the row.")
        yield _Entry(file, line, name, _tidy(text))


def _refuse_moved_cells(table: RowTable, column: str, file: Path) -> None:
    for line, written in table.written.items():
        if written.count(table.delimiter) < table.header.index(column):
            raise ExecubenchError(f"{file}:{line}: this row has fewer cells than the header has names. Fill it in.")
    if table.delimiter in (",", ";") and (shifted := first_shifted_line(table, [column], [column])):
        raise ExecubenchError(
            f"{file}:{shifted}: a {table.delimiter!r} in this row may belong to its transcript, and would then move "
            "the other cells. Put quotes around the transcript."
        )


def _is_header(names: Sequence[str]) -> bool:
    return "file_name" in names and any(name in names for name in TEXT_COLUMNS)


def _no_recording() -> UnavailableError:
    return UnavailableError(
        f"There is no recording with a transcript. Name a folder of recordings with {Option.DATA_DIR}. "
        "NAME.wav has its transcript in NAME.txt."
    )
