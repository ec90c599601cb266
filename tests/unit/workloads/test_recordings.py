"""A folder of recordings as people have them: nothing in it is dropped in silence, and no cut file is read."""

import io
import json
import shutil
import struct
import unicodedata

import numpy as np
import pytest
import soundfile

from execubench.errors import ExecubenchError
from execubench.models.media.spectrogram import read_samples
from execubench.workloads.transcribe.clips import find_clips
from tests.support import WHISPER

SOUND = WHISPER.with_name("2.wav")
SAMPLES = 32_000
FRAMES = 3000
KINDS = {
    "wav": {"format": "WAV"},
    "big-endian wav": {"format": "WAV", "endian": "BIG"},
    "extensible wav": {"format": "WAVEX", "subtype": "PCM_24"},
    "rf64": {"format": "RF64"},
    "sphere": {"format": "NIST"},
    "flac": {"format": "FLAC"},
    "vorbis": {"format": "OGG"},
    "opus": {"format": "OGG", "subtype": "OPUS"},
    "mp3": {"format": "MP3"},
    "constant mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5},
}
ID3V1 = b"TAG" + bytes(125)
ID3V2 = b"ID3\4\0\0\0\0\1\2" + b"\xff\xf3" * 65


def folder_with(folder, *sounds, **texts):
    for name in sounds:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SOUND, folder / name)
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
    return folder


def transcripts(folder):
    return {name: clip.transcript for name, clip in find_clips(folder).items()}


def test_each_file_that_is_not_used_is_counted_with_its_reason(tmp_path, caplog):
    texts = {"metadata.csv": "file_name,text,speaker\na.wav,one,x\nvoice.m4a,two,y\n", "notes.txt": "", ".DS_Store": ""}
    folder_with(tmp_path, "a.wav", "a.flac", "voice.m4a", *(f"more/{n}.wav" for n in range(4)), **texts)
    assert transcripts(tmp_path) == {"a.wav": "one"}
    said = caplog.text.replace(tmp_path.name, "DIR")
    assert "5 files of DIR (a.flac, more/0.wav, more/1.wav and 2 more): no transcript" in said
    assert "1 file of DIR (voice.m4a): not WAV, FLAC, MP3, Ogg or Opus" in said
    assert "1 file of DIR (notes.txt): no recording" in said
    assert "not used: speaker" in said
    assert len(caplog.records) == 4


def test_recordings_beside_the_workloads_own_folder_are_counted(tmp_path, caplog):
    folder_with(tmp_path, "a.wav", "transcribe/b.wav", **{"a.txt": "one", "transcribe/b.txt": "two"})
    assert transcripts(tmp_path) == {"b.wav": "two"}
    assert "(a.wav): only the recordings in its folder transcribe" in caplog.text


def test_a_missing_recording_does_not_hide_one_that_can_not_be_read(tmp_path, caplog):
    folder_with(tmp_path, "a.wav", "voice.m4a", **{"metadata.csv": "file_name,text\na.wav,x\nvoice.m4a,y\na.flac,x"})
    with pytest.raises(ExecubenchError, match=r"csv:4: .*\(a.flac\)"):
        find_clips(tmp_path)
    assert "(voice.m4a): not WAV" in caplog.text


def test_recordings_of_which_none_can_be_read_are_named(tmp_path, caplog):
    with pytest.raises(ExecubenchError, match="no recording with a transcript"):
        find_clips(folder_with(tmp_path, "voice.m4a", **{"voice.txt": "hello"}))
    assert "voice.m4a" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("metadata.csv", "file_name,text\na.wav,x\nb.wav,y\nsub/c.wav,z\n", r"csv:3: .*2 .*\(b.wav, sub/c.wav\)"),
        ("metadata.jsonl", '{"file_name": "b.wav", "text": "y"}', r"jsonl:1: .*\(b.wav\)"),
        ("1.trans.txt", "a x\nb y\n", r"txt:2: .*\(b\)"),
        ("transcription", "x (a)\ny (b)\n", r"transcription:2: .*\(b\)"),
        ("transcription", "x (a)\ny b\n", "transcription:2: .* no name"),
        ("metadata.csv", "file_name,text\na.wav,x\n,y\n", "csv:3: .* no file_name"),
        ("metadata.csv", "file_name,text\na.wav,x\n./a.wav,y\n", "csv:3: a.wav has another transcript at .*csv:2"),
        ("metadata.csv", "file_name,text,speaker\na.wav,red, fox\n", "csv:2: a ',' in this row"),
        ("metadata.jsonl", '{"file_name": "a.wav", "text": ["x"]}', "jsonl:1: .* text"),
    ],
)
def test_a_list_that_does_not_fit_its_folder_is_refused_with_its_line(tmp_path, name, text, said):
    with pytest.raises(ExecubenchError, match=said):
        find_clips(folder_with(tmp_path, "a.wav", **{name: text}))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nfile_name;transcription\na.wav;red, fox\n",
        "My clips\n\nFile Name\tSentence\na.wav\tred, fox\n   \n",
        'file_name,text\n.\\A.WAV,"red, fox"\na.wav,"red, fox"\n',
    ],
)
def test_a_list_may_be_saved_as_a_file_of_questions_may(tmp_path, text):
    assert transcripts(folder_with(tmp_path, "a.wav", **{"metadata.csv": text})) == {"a.wav": "red, fox"}


def test_each_recording_gets_the_transcript_of_its_own_name(tmp_path, caplog):
    listed = {"a.wav": "one", "a.flac": "two", "take.1": "three", "café.wav": "four", "memo.m4a": "five", "b": "old"}
    lines = "".join(json.dumps({"file_name": f"x/{name}", "text": text}) + "\n" for name, text in listed.items())
    decomposed = unicodedata.normalize("NFD", "café.wav")
    sounds = [f"set/x/{name}" for name in ("a.wav", "a.flac", "take.1.wav", decomposed, "memo.wav", "b.wav")]
    folder_with(tmp_path, *sounds, **{"set/metadata.jsonl": lines, "set/x/b.txt": "six"})
    (tmp_path / "set/x/loop").symlink_to(tmp_path / "set")
    assert transcripts(tmp_path) == dict(zip(sounds, ["one", "two", "three", "four", "five", "six"], strict=True))
    assert "another transcript for set/x/b.wav" in caplog.text


def encoded(rate=16_000, channels=1, **kind):
    file = io.BytesIO()
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (SAMPLES * rate // 16_000, channels))
    soundfile.write(file, noise, rate, **kind)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def from_bytes(data, frames=FRAMES):
        (tmp_path / "clip.wav").write_bytes(data)
        return len(read_samples(tmp_path / "clip.wav", frames))

    return from_bytes


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_file_is_read_and_one_that_is_cut_anywhere_is_refused(read, kind, capfd):
    data = encoded(**KINDS[kind])
    assert read(data) == SAMPLES
    # Each frame of FLAC and MP3, and each page of Ogg, starts with one of these.
    starts = [at for mark in (b"\xff\xf8", b"\xff\xf3", b"OggS") if (at := data.rfind(mark)) > 0]
    for end in [*range(len(data) // 3, len(data), len(data) // 11), len(data) - 1, *starts]:
        with pytest.raises(ExecubenchError, match=r"clip.wav is cut short"):
            read(data[:end])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22_050, 2), (44_100, 1), (48_000, 2)])
def test_an_mp3_with_tags_is_read_with_or_without_its_count_of_frames(read, rate, channels):
    data = encoded(rate, channels, **KINDS["constant mp3"])
    for each in (data, data.replace(b"Info", bytes(4), 1)):
        assert SAMPLES <= read(ID3V2 + each + ID3V1) < 1.2 * SAMPLES
        with pytest.raises(ExecubenchError, match="cut short"):
            read(ID3V2 + each[:-7])


def test_a_file_that_the_decoder_would_leave_early_is_refused(read):
    for data in (encoded(format="OGG"), encoded(format="MP3")):
        with pytest.raises(ExecubenchError, match=r"clip.wav .*Save it"):
            read(data + data)


def test_an_mp3_whose_length_the_decoder_guesses_too_short_is_refused(read):
    """With no count of frames, it takes the first one's bit rate for all."""
    parts = [encoded(format="MP3", bitrate_mode="CONSTANT", compression_level=level) for level in (0, 0.7)]
    with pytest.raises(ExecubenchError, match="would be read only in part"):
        read(b"".join(part.replace(b"Info", bytes(4), 1) for part in parts))


def test_a_file_that_was_written_to_a_pipe_states_no_length_and_is_read(read):
    flac = bytearray(encoded(format="FLAC"))
    flac[22:26] = bytes(4)
    wav = bytearray(encoded(format="WAV"))
    wav[4:8] = wav[40:44] = struct.pack("<I", 2**32 - 1)
    assert (read(flac), read(wav)) == (SAMPLES, SAMPLES)
    with pytest.raises(ExecubenchError, match="lasts over 1 s, and the model takes 1 s"):
        read(flac, 100)
    with pytest.raises(ExecubenchError, match="cut short"):
        read(flac[:-100])
