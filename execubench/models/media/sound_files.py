"""Reads a recording, and refuses one that is cut short: its lost words would count against the model.

libsndfile reads what is left of most kinds of file without an error, so their own lengths are checked here.
"""

import re
import struct
from pathlib import Path

import numpy as np
import soundfile

from execubench.common.files import MIB, read_user_bytes
from execubench.errors import ExecubenchError
from execubench.models.arrays import Array

MAX_SAMPLE_RATE = 384_000
MAX_FILE_BYTES = 256 * MIB
# What libsndfile gives for a FLAC file that was written to a pipe.
UNSTATED_FRAMES = 2**63 - 1
# A program that writes WAV to a pipe states 2 or 4 GiB, or a little less.
UNSTATED_WAV_BYTES = 0x7FFF_0000

# TIMIT's .WAV files are NIST SPHERE.
SPHERE_COUNT = re.compile(rb"NIST_1A\n.{0,1000}?\nsample_count -i ([0-9]{1,18})", re.DOTALL)

OGG_PAGE = b"OggS"
OGG_HEADER_BYTES = 27
OGG_LAST_PAGE = 4

ID3_HEADER_BYTES = 10
MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")
MP3_COUNT = re.compile(rb"(?:Xing|Info)...(.)(....)", re.DOTALL)
MP3_COUNT_WITHIN_BYTES = 52
# The frame that holds the count, and the encoder's delay and padding, give no sound.
MP3_SILENT_FRAMES = 6
MPEG_1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
MPEG_2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
MPEG_1_RATES = (44_100, 48_000, 32_000, 0)

CUT_SHORT = "is cut short or damaged. Copy it again from its source"
JOINED = "is several files joined, of which only the first would be read. Save it again as one"


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after each read, which fails at the end of a file that states no length."""

    def seekable(self) -> bool:
        return False


def read_sound(file: Path, most_s: float) -> tuple[Array, int]:
    """Return a recording as one channel, and its samples a second."""
    data = _without_tag(read_user_bytes(file, MAX_FILE_BYTES))
    if fault := _container_fault(data):
        raise ExecubenchError(f"{file} {fault}.")
    try:
        sound = _Stream(file)
    except soundfile.LibsndfileError as error:
        raise ExecubenchError(f"{file} can't be read. {error.error_string} Save it as WAV or FLAC.") from None
    with sound:
        channels = _channels(sound, file, most_s)
    if (count := SPHERE_COUNT.match(data)) and len(channels) < int(count[1]):
        raise ExecubenchError(f"{file} {CUT_SHORT}.")
    frame_samples = 1152 if sound.samplerate in MPEG_1_RATES else 576
    if len(channels) < (len(_mp3_frame_ends(data)) - MP3_SILENT_FRAMES) * frame_samples:
        raise ExecubenchError(f"{file} would be read only in part, since it states no length. Save it as WAV or FLAC.")
    if not channels.size or not np.isfinite(channels).all():
        raise ExecubenchError(f"{file} holds no sound, or samples that are no numbers. Leave it out.")
    return channels.mean(axis=1), sound.samplerate


def _channels(sound: _Stream, file: Path, most_s: float) -> Array:
    rate = sound.samplerate
    if rate > MAX_SAMPLE_RATE:
        raise ExecubenchError(f"{file} has {rate:,} samples a second. Resample it to 16 kHz.")
    most = int(most_s * rate)
    try:
        channels: Array = sound.read(min(sound.frames, most + 1), always_2d=True)
    except soundfile.LibsndfileError:
        raise ExecubenchError(f"{file} {CUT_SHORT}.") from None
    is_stated = sound.frames != UNSTATED_FRAMES
    if len(channels) > most:
        length = f"{sound.frames / rate:.1f}" if is_stated else f"over {most_s:g}"
        raise ExecubenchError(f"{file} lasts {length} s, and the model takes {most_s:g} s. Cut it into shorter clips.")
    # An MP3 file's length may be an estimate.
    if is_stated and len(channels) < sound.frames and sound.format != "MP3":
        raise ExecubenchError(f"{file} {CUT_SHORT}.")
    return channels


def _without_tag(data: bytes) -> bytes:
    if data.startswith(b"ID3") and len(data) >= ID3_HEADER_BYTES:
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(data[6:ID3_HEADER_BYTES])))
        return data[ID3_HEADER_BYTES + size :].lstrip(b"\0")
    return data


def _container_fault(data: bytes) -> str | None:
    if data.startswith((b"RIFF", b"RIFX", b"RF64")):
        return _wav_fault(data)
    if data.startswith(OGG_PAGE):
        return _ogg_fault(data)
    return _mp3_fault(data)


def _wav_fault(data: bytes) -> str | None:
    chunk = struct.Struct(">4sI" if data.startswith(b"RIFX") else "<4sI")
    at = 12
    long_size = 0
    while at + chunk.size <= len(data):
        name, size = chunk.unpack_from(data, at)
        at += chunk.size
        if name == b"ds64":
            long_size = int.from_bytes(data[at + 8 : at + 16], "little")
        if name == b"data":
            return CUT_SHORT if len(data) - at < (long_size or size) < UNSTATED_WAV_BYTES else None
        at += size + size % 2
    return None


def _ogg_fault(data: bytes) -> str | None:
    at = 0
    has_ended = False
    while data.startswith(OGG_PAGE, at) and at + OGG_HEADER_BYTES <= len(data):
        if has_ended:
            return JOINED
        has_ended = bool(data[at + 5] & OGG_LAST_PAGE)
        at += OGG_HEADER_BYTES
        segments = data[at - 1]
        at += segments + sum(data[at : at + segments])
    return None if has_ended and at <= len(data) else CUT_SHORT


def _mp3_fault(data: bytes) -> str | None:
    """A file that does not count its frames, and is cut just between two, can't be told from a whole one."""
    ends = _mp3_frame_ends(data)
    if not ends:
        return None
    at, frames = ends[-1], len(ends)
    count = MP3_COUNT.search(data[:MP3_COUNT_WITHIN_BYTES])
    stated = int.from_bytes(count[2]) if count and ord(count[1]) & 1 else 0
    if at > len(data) or frames < stated + bool(stated):
        return CUT_SHORT
    # Most encoders leave the frame that holds the count out of it.
    return JOINED if stated and (frames > stated + 2 or data.startswith(b"ID3", at)) else None


def _mp3_frame_ends(data: bytes) -> list[int]:
    ends = []
    at = 0
    while MP3_FRAME.match(data, at) and (size := _mp3_frame_bytes(data[at : at + 3].ljust(3, b"\x10"))):
        at += size
        ends.append(at)
    return ends


def _mp3_frame_bytes(header: bytes) -> int:
    """Return the size of a frame of layer III. 0 if its header gives none."""
    halvings = {3: 0, 2: 1, 0: 2}[header[1] >> 3 & 3]  # Of the rate: MPEG 1, 2 and 2.5.
    kbps = (MPEG_2_KBPS if halvings else MPEG_1_KBPS)[header[2] >> 4]
    rate = MPEG_1_RATES[header[2] >> 2 & 3] >> halvings
    samples = 576 if halvings else 1152
    return samples * kbps * 1000 // 8 // rate + (header[2] >> 1 & 1) if kbps and rate else 0
