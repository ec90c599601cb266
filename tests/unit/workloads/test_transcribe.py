"""The transcribe workload, on a tiny Whisper that optimum-executorch exported."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

from execubench.analysis.pooling import collect
from execubench.errors import ExecubenchError
from execubench.models.media.spectrogram import log_mel, read_samples
from execubench.schemas.request import Decoding, Exchange
from execubench.schemas.workload import Row
from execubench.workloads.transcribe.clips import find_clips
from execubench.workloads.transcribe.workload import Transcribe
from execubench.workloads.verdicts import Conversation, Tally
from tests.support import PROGRAMS, TINY, WHISPER, recordings
from tests.support.local_runs import cells_of

ENTRY = {"name": "transcribe", "max_tokens": 12}
SOUND = WHISPER.with_name("2.wav")


def heard(transcript, reply, language):
    row = Row(id="a", bucket="all", data={"transcript": transcript, "language": language, "seconds": 2})
    decoding = Decoding(encoder_ms=100, first_token_ms=40, other_tokens_ms=60, sampled_tokens=4)
    asked = {"max_tokens": 9, "reuse_cache": False, "started_ns": 0, "ended_ns": 1}
    return Conversation(row, [Exchange(status="ok", reply=reply, decoding=decoding, **asked)])


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
def test_the_text_is_that_of_transformers(store, tmp_path, engine):
    texts = recordings(tmp_path / "data")
    (cell,) = cells_of(store, WHISPER, [ENTRY], tmp_path / "data", engine=engine)
    requests = store.raw_job(cell.jobs[0]).requests
    seconds = sum(each.decoding.total_ms for each in requests) / 1000
    assert {each.row: each.reply for each in requests} == texts
    assert cell.metrics["wer"].value == 0
    assert cell.metrics["real_time_factor"].value == pytest.approx(seconds / 1.5)
    assert cell.metrics["peak_rss_mib"].value > 1


def test_the_spectrogram_is_that_of_transformers():
    expected = np.load(WHISPER.with_name("features-2.npy"))
    assert np.abs(log_mel(read_samples(SOUND, 100), 80, 100) - expected).max() < 1e-4


def test_a_stereo_recording_at_another_rate_gives_the_same_samples(tmp_path):
    samples = read_samples(WHISPER.with_name("0.wav"), 100)
    faster = resample_poly(samples, 441, 160)
    soundfile.write(tmp_path / "a.flac", np.column_stack([1.5 * faster, 0.5 * faster]), 44_100)
    assert np.abs(read_samples(tmp_path / "a.flac", 100) - samples)[50:-50].max() < 0.002


@pytest.mark.parametrize(
    ("transcript", "reply", "language", "errors", "words"),
    [
        ("mister john has ten colours", " Mr. John has 10 colors.", "en", 0, 5),
        ("one red fox ran", "Red box ran far", "en", 3, 4),
        ("red fox", "", "en", 2, 2),
        ("Guten Tag, Welt", "guten tag geld", "de", 1, 3),
        ("今日は晴れ", "今日は雨", "ja", 2, 5),
    ],
)
def test_errors_are_counted_after_normalising(transcript, reply, language, errors, words):
    (verdict,) = Transcribe().grade([heard(transcript, reply, language)], None)
    assert verdict.scores["wer"] == Tally(errors, words)
    assert "wer_whisper" not in verdict.scores
    assert verdict.scores["real_time_factor"] == Tally(0.2, 2)
    assert verdict.scores["decoder_step_ms"] == Tally(60, 3)


@pytest.mark.parametrize(
    ("transcript", "reply", "language", "ours", "whispers"),
    [
        ("दिन मेल कीमा।", "दान मेल कीमा", "hi", Tally(1, 3), Tally(0, 6)),
        ("கடல் மலை", "கடல் மாலை", "ta", Tally(1, 2), Tally(2, 2)),
        ("ดี", "ดู", "th", Tally(1, 2), Tally(0, 1)),
        ("ten दिन café", "10 दान cafe", "en", Tally(1, 3), Tally(0, 4)),
    ],
)
def test_vowel_signs_count_and_whispers_figure_is_kept_for_all_rows(transcript, reply, language, ours, whispers):
    marked, plain = Transcribe().grade([heard(transcript, reply, language), heard("a", "b", language)], None)
    assert (marked.scores["wer"], marked.scores["wer_whisper"]) == (ours, whispers)
    assert plain.scores["wer"] == plain.scores["wer_whisper"] == Tally(1, 1)


def test_whispers_figure_covers_the_rows_of_a_job_in_which_it_did_not_differ():
    def part(job_id, **hits):
        score = {"of": 2, "lines": [], "row": job_id, "cluster": job_id, "detail": None}
        scores = [score | {"metric": name, "hits": each} for name, each in hits.items()]
        about = {"job": SimpleNamespace(job_id=job_id), "bucket": SimpleNamespace(kind="check", pace=None)}
        return SimpleNamespace(key=SimpleNamespace(workload="transcribe"), scores=scores, requests=[], **about)

    found = collect([part("a", wer=1), part("b", wer=2, wer_whisper=0)])
    assert {each.row: each.value for each in found["wer_whisper"].observations} == {"a": 1, "b": 0}
    assert list(collect([part("a", wer=1)])) == ["wer"]


@pytest.mark.integration
def test_three_words_with_a_wrong_vowel_sign_are_three_errors(store, cases):
    folder = cases / "kinds/vowel-signs-in-wer"
    expected = json.loads((folder / "expected.json").read_bytes())["expected"]
    (cell,) = cells_of(store, folder / "model.pte", [{"name": "transcribe", "language": "hi"}], folder / "clips")
    assert store.raw_job(cell.jobs[0]).requests[-1].reply.strip() == expected["reply"]
    assert (cell.metrics["wer"].value, cell.metrics["wer_whisper"].value) == (expected["wer"], 0)
    assert cell.worst_rows == [f"0.wav, 3 of {expected['words']} words wrong"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "red, fox\r\n"),
        ("metadata.csv", 'file_name,Transcription\r\na.WAV,"red, fox"\r\n\r\n'),
        ("metadata.csv", "file_name;transcription\r\na.WAV;red, fox\r\n"),
        ("12-34.trans.txt", "\na red, fox\n"),
        ("cards.transcription", "<s> red, fox  </s> (a)\r\n"),
    ],
)
def test_transcripts_are_found_as_corpora_keep_them(tmp_path, name, text, encoding):
    (tmp_path / "part").mkdir()
    for sound in ("a.WAV", "._a.WAV", "untranscribed.wav"):
        shutil.copy(SOUND, tmp_path / "part" / sound)
    (tmp_path / "part" / name).write_bytes(text.encode(encoding))
    assert {name: clip.transcript for name, clip in find_clips(tmp_path).items()} == {"part/a.WAV": "red, fox"}


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("metadata.csv", "file_name,text\na.wav,red, fox\n", "2: this row has more cells"),
        ("metadata.csv", "file_name,speaker,text\na.wav,red fox\n", "2: this row has fewer cells"),
        ("metadata.csv", "file_name,text\na.wav,Łódź\n", "2: this is not UTF-8"),
        ("a.txt", "Łódź", "1: this is not UTF-8"),
    ],
)
def test_a_transcript_that_would_be_misread_is_refused(tmp_path, name, text, said):
    shutil.copy(SOUND, tmp_path / "a.wav")
    (tmp_path / name).write_bytes(text.encode("cp1250"))
    with pytest.raises(ExecubenchError, match=f"{name}:{said}"):
        find_clips(tmp_path)


def test_an_empty_transcript_is_named(tmp_path, caplog):
    shutil.copy(SOUND, tmp_path / "a.wav")
    (tmp_path / "metadata.csv").write_text("file_name,text\na.wav,\n")
    assert find_clips(tmp_path)["a.wav"].transcript == ""
    assert "empty transcript, such as a.wav" in caplog.text


@pytest.mark.integration
def test_what_can_not_be_transcribed_is_named(store, tmp_path):
    def reason(model=WHISPER, **entry):
        return cells_of(store, model, [ENTRY | entry], tmp_path / "data")[0].reason

    other_tokenizer = {"tokenizer": str(TINY.with_name("tokenizer.json"))}
    assert "no recording with a transcript" in reason()
    recordings(tmp_path / "data")
    assert "no language 'fr'" in reason(language="fr")
    assert "lacks Whisper's <|startoftranscript|>" in reason({"model": str(WHISPER), **other_tokenizer})
    assert "has no encoder" in reason({"model": str(PROGRAMS / "convolution.pte"), **other_tokenizer})
    soundfile.write(tmp_path / "data/0.wav", np.zeros(32_000), 16_000)
    assert "0.wav lasts 2.0 s, and the model takes 1 s" in reason()
    (tmp_path / "data/0.wav").write_text("<html>")
    assert "0.wav can't be read" in reason()
