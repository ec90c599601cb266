"""Prompts with pictures and clips, against what the real processors made of the same files."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from execubench.errors import ExecubenchError
from execubench.models.arrays import cached_values
from execubench.models.media.parts import media_part
from execubench.models.resolve import resolve_model
from execubench.models.tensor_task import Signature
from execubench.plans.rows import choose_rows
from execubench.pte.llm import find_convention, is_llm, llm_metadata
from execubench.pte.program import read_program
from execubench.schemas.plan import ModelEntry, WorkloadEntry
from execubench.workloads.base import user
from tests.support import MEDIA, TINY
from tests.support.media import FAMILIES, SMOLVLM, expected, prepared, resolved


def tokens_of(model, messages):
    template = model.files.chat_template
    return model.tokenizer.encode_chat(template.render(messages), template)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tokens_are_the_real_processors(family):
    model = resolved(family)
    cases = expected(family)["cases"]
    for case in cases:
        assert tokens_of(model, prepared(case["messages"], model.files.processor)) == case["prompt"]
    # The templates for pictures lose a message that is a string.
    assert tokens_of(model, [user("What is the capital of France?")]) == cases[0]["prompt"]


def test_a_transcript_is_asked_for_as_mistrals_library_does():
    model = resolved("voxtral")
    clip = media_part(MEDIA / "short.flac", model.files.processor)
    asked = [{"role": "user", "content": [clip], "transcribe": "en"}]
    assert tokens_of(model, asked) == expected("voxtral")["transcription"]


@pytest.mark.parametrize("family", ["gemma3", "smolvlm", "llava", "voxtral"])
def test_the_tensors_are_the_real_processors(family):
    processor = resolved(family).files.processor
    theirs = np.load(MEDIA / family / "prepared.npz")
    assert len(theirs) >= 2
    for name, tensor in theirs.items():
        ours = cached_values(Signature(**media_part(MEDIA / name, processor)["tensor"]))
        # One level of a pixel is 0.008 or more.
        assert np.abs(ours - tensor.reshape(ours.shape)).max() < 1e-3, name


def test_the_old_names_and_order_give_the_same_convention():
    program = read_program(SMOLVLM)
    old = {"text_decoder": "text_model", "token_embedding": "token_embeddings", "vision_encoder": "image_encoder"}
    methods = {old[name]: replace(each, name=old[name]) for name, each in program.methods.items()}
    methods["text_model"] = replace(methods["text_model"], inputs=methods["text_model"].inputs[::-1])
    found, new = find_convention(replace(program, methods=methods)), find_convention(program)
    assert found.methods == ("text_model", "token_embeddings", "image_encoder")
    assert replace(found, methods=new.methods, encoder=replace(found.encoder, method="vision_encoder")) == new


def test_gemma_4_is_an_llm_and_what_is_missing_is_named():
    program = read_program(MEDIA / "gemma4.pte")
    assert is_llm(program)
    with pytest.raises(ExecubenchError, match=r"Gemma 4's.*states no window"):
        llm_metadata(program, "gemma4.pte")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: found | {"processor_class": "Qwen2VLProcessor"}, "Its processor is Qwen2VLProcessor"),
        (lambda found: found | {"image_seq_len": 81}, "image_seq_len as 81, where 4"),
        (lambda found: found | {"max_image_size": {"longest_edge": 512}}, r"\(512, 512\), where \(28, 28\)"),
        (lambda found: found | {"image_mean": [1, 2]}, "can't be read"),
        (lambda found: found | {"processor_class": "VoxtralProcessor"}, "can't be read"),
        (lambda found: [], "no JSON object"),
        (lambda found: {}, "No preprocessor_config.json"),
    ],
)
def test_a_processor_is_never_guessed_and_text_still_runs(change, words, tmp_path):
    folder = shutil.copytree(SMOLVLM.parent, tmp_path / "model")
    file = folder / "processor_config.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    model = resolved(folder)
    with pytest.raises(ExecubenchError, match=words):
        choose_rows(WorkloadEntry(name="speed", image=str(MEDIA / "wide.png")), model, 0, None)
    assert tokens_of(model, [user("What is the capital of France?")]) == expected("smolvlm")["cases"][0]["prompt"]


def test_the_files_of_an_older_checkpoint_give_the_same(tmp_path):
    folder = shutil.copytree(SMOLVLM.parent, tmp_path / "model")
    settings = json.loads((folder / "processor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings.pop("image_processor")), "utf-8-sig")
    (folder / "processor_config.json").write_text(json.dumps(settings))
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    old, new = resolved(folder).files, resolved("smolvlm").files
    assert (old.processor, old.chat_template) == (new.processor, new.chat_template)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_media_are_refused_while_planning(tmp_path):
    model = resolved("smolvlm")
    Image.new("1", (10_000, 9_000)).save(tmp_path / "large.png")
    (tmp_path / "text.png").write_text("no picture")
    for name, words in {"large.png": "Scale it down", "none.png": "does not exist", "text.png": "no image"}.items():
        with pytest.raises(ExecubenchError, match=words):
            choose_rows(WorkloadEntry(name="speed", image=str(tmp_path / name)), model, 0, None)
    with pytest.raises(ExecubenchError, match="no encoder for a clip"):
        choose_rows(WorkloadEntry(name="speed", audio=str(MEDIA / "short.flac")), model, 0, None)
    blind = resolve_model(ModelEntry(model=str(TINY)), None)
    with pytest.raises(ExecubenchError, match="no encoder for a picture"):
        choose_rows(WorkloadEntry(name="speed", image=str(MEDIA / "wide.png")), blind, 0, None)
    with pytest.raises(ExecubenchError, match="1 pictures or clips, and 2 times <image>"):
        tokens_of(model, [user("An <image> tag", [media_part(MEDIA / "wide.png", model.files.processor)])])


def test_a_questions_file_is_known_by_the_content_of_its_pictures(tmp_path):
    def planned():
        return choose_rows(WorkloadEntry(name=str(tmp_path / "q.csv"), max_tokens=4), resolved("smolvlm"), 0, None)

    (tmp_path / "q.csv").write_text(
        "id,Image,question,answer\n1,in\\a.png,What?,x\n2,,Why?,y\n3,in/a.png|in/a.png,Both?,z\n"
    )
    with pytest.raises(ExecubenchError, match=r"row 1 names in\\a.png, which is no file"):
        planned()
    (tmp_path / "in").mkdir()
    shutil.copy(MEDIA / "wide.png", tmp_path / "in/a.png")
    first = planned()
    assert {row.id: len(row.media) for row in first.rows} == {"1": 1, "2": 0, "3": 2}
    assert str(tmp_path) not in first.model_dump_json()
    shutil.copy(MEDIA / "tall.png", tmp_path / "in/a.png")
    assert planned().buckets[0].name != first.buckets[0].name


def test_a_tokenizer_beside_a_model_goes_before_one_in_the_folder_above(tmp_path):
    shutil.copytree(MEDIA / "voxtral", tmp_path / "voxtral")
    shutil.copy(TINY.with_name("tokenizer.json"), tmp_path)
    model = resolve_model(ModelEntry(model=str(tmp_path / "voxtral/model.pte")), None)
    assert model.files.tokenizer == tmp_path / "voxtral/tekken.json"


def test_transcribe_says_why_an_llm_that_hears_cannot_be_used(tmp_path):
    model = resolved("voxtral", tokenizer=str(TINY.with_name("tokenizer.json")))
    with pytest.raises(ExecubenchError, match="wrong tokenizer"):
        choose_rows(WorkloadEntry(name="transcribe"), model, 0, tmp_path)
