"""What a method is given: the user's files, each used or named, or else fair seeded values."""

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from execubench.errors import ExecubenchError
from execubench.models.arrays import cached_values
from execubench.models.resolve import resolve_model
from execubench.plans.rows import choose_rows
from execubench.report.figures import inputs_label
from execubench.schemas.plan import ModelEntry, WorkloadEntry
from tests.support import FIXTURES, PROGRAMS
from tests.support.local_runs import cells_of

KINDS = FIXTURES / "cases/kinds"
TENSORS = FIXTURES / "cases/tensors"
EMBEDDER = TENSORS / "embedder.pte"
SENTENCES = ["The rays of light", "Red light, and blue light", "Light"]


def resolved(model, **entry):
    return resolve_model(ModelEntry(model=str(model), **entry), None)


def arrays(task):
    return [cached_values(each) for each in task.inputs]


@pytest.fixture
def bert(tmp_path):
    """A tokenizer that is built like BERT's, and is saved in the test's folder."""
    words = "[UNK] [CLS] [SEP] [PAD] the rays of light red blue and ,"
    tokenizer = Tokenizer(models.WordPiece({word: at for at, word in enumerate(words.split())}, unk_token="[UNK]"))
    tokenizer.add_special_tokens(words.split()[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tokenizer


def test_seeded_ids_span_their_table_under_a_full_mask():
    ids, mask = arrays(resolved(EMBEDDER).input_maker().seeded(0))
    assert ids.shape == mask.shape == (1, 128)
    assert 0 <= ids.min() < 30 and 570 < ids.max() < 600
    assert mask.all()


def test_each_seeded_input_stays_within_its_own_table():
    ids, mask, types = arrays(resolved(TENSORS / "sentiment.pte").input_maker().seeded(0))
    assert (ids.max() > 300, mask.min(), types.max()) == (True, 1, 1)


def test_a_seeded_image_spans_its_range():
    (pixels,) = arrays(resolved(KINDS / "seeded-pixels/good.pte").input_maker().seeded(0))
    assert pixels.min() < 8 and pixels.max() > 247
    (normalised,) = arrays(resolved(TENSORS / "photo_a.pte", preprocess={"mean": 0.5}).input_maker().seeded(0))
    assert (normalised.min(), normalised.max()) == (-0.5, 0.5)


def test_whole_numbers_of_unknown_use_are_said_to_be_0_or_1():
    work = choose_rows(WorkloadEntry(name="tensor"), resolved(TENSORS / "counts.pte"), 0, None)
    assert inputs_label(work.buckets[0].tensors) == "seeded int64[4] of 0 or 1"


@pytest.mark.parametrize(
    ("model", "size", "message"),
    [(EMBEDDER, "129", "does not fit"), (EMBEDDER, "2x3x4", "such as 1x128"), (TENSORS / "half.pte", "2", "No input")],
)
def test_a_size_that_the_model_does_not_take_is_refused(model, size, message):
    with pytest.raises(ExecubenchError, match=message):
        resolved(model).input_maker().seeded(0, size)


@pytest.mark.parametrize("text", [*SENTENCES, "light " * 20])
def test_a_text_is_padded_and_cut_as_its_tokenizer_would(bert, tmp_path, text):
    (tmp_path / "a.txt").write_bytes(f"{text}\r\n".encode("utf-8-sig"))
    maker = resolved(TENSORS / "sentiment.pte", tokenizer=str(tmp_path / "tokenizer.json")).input_maker()
    bert.enable_padding(pad_id=3, length=12)
    bert.enable_truncation(12)
    expected = bert.encode(text)
    found = [each[0].tolist() for each in arrays(maker.from_files([tmp_path / "a.txt"]))]
    assert found == [expected.ids, expected.attention_mask, expected.type_ids]
    assert bool(maker.cut_texts) == bool(expected.overflowing)


def test_the_arrays_of_a_row_are_matched_by_their_usual_names(tmp_path):
    ids = np.array([[5, 6, 7]])
    np.savez(tmp_path / "a.npz", attention_mask=[[1, 1, 0]], token_type_ids=ids * 0, input_ids=ids)
    found = arrays(resolved(EMBEDDER).input_maker().from_files([tmp_path / "a.npz"]))
    assert [each.tolist() for each in found] == [[[5, 6, 7]], [[1, 1, 0]]]


@pytest.mark.parametrize(
    ("saved", "message"),
    [([[[1, 2]]], "holds 1 arrays"), ([[[1, 600]], [[1, 1]]], "table has 600"), ([[[1.5]], [[1]]], "holds float64")],
)
def test_a_row_that_does_not_fit_is_refused(tmp_path, saved, message):
    np.savez(tmp_path / "a.npz", *saved)
    with pytest.raises(ExecubenchError, match=message):
        resolved(EMBEDDER).input_maker().from_files([tmp_path / "a.npz"])


@pytest.mark.integration
@pytest.mark.parametrize("suffix", ["txt", "npz"])
def test_the_users_sentences_are_what_runs(store, bert, tmp_path, suffix):
    words = np.load(TENSORS / "embedder-words.npy")
    for folder in ("data/fidelity", "outputs"):
        (tmp_path / folder).mkdir(parents=True)
    for number, text in enumerate(SENTENCES):
        ids = np.array([bert.encode(text).ids])
        file = tmp_path / f"data/fidelity/{number}.{suffix}"
        file.write_text(text) if suffix == "txt" else np.savez(file, ids=ids, mask=np.ones_like(ids))
        np.save(tmp_path / f"outputs/{number}.npy", words[ids].mean(1))
    files = {"model": EMBEDDER, "reference": tmp_path / "outputs", "tokenizer": tmp_path / "tokenizer.json"}
    (cell,) = cells_of(store, {key: str(path) for key, path in files.items()}, ["fidelity"], tmp_path / "data")
    assert cell.metrics["largest_difference"].value < 1e-6
    assert cell.rows_finished == 3
    assert inputs_label(cell.tensors) == "your int64[1, 3 to 8], int64[1, 3 to 8]"
    assert "top1_agreement" not in cell.metrics


@pytest.mark.parametrize("names", [[], ["fidelity/a.csv"], ["fidelity/a.npy"], ["a.png"]])
def test_nothing_is_made_up_in_place_of_data_that_can_not_be_used(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    np.save(reference := tmp_path.with_suffix(".npy"), [1.0])
    with pytest.raises(ExecubenchError, match=r"No file of .* can be an input"):
        choose_rows(WorkloadEntry(name="fidelity"), resolved(EMBEDDER, reference=str(reference)), 0, tmp_path)


def test_every_image_is_a_row_and_every_other_file_is_counted(tmp_path, caplog):
    (folder := tmp_path / "classify/0").mkdir(parents=True)
    formats = {"jpg": "JPEG", "jfif": "JPEG", "tif": "TIFF", "gif": "GIF", "PNG": "PNG", "webp": "WEBP"}
    for suffix, kind in formats.items():
        Image.new("RGB", (9, 9), "red").save(folder / f"a.{suffix}", kind)
    for name in ("0/a.heic", "0/a.txt", "b.png", "0/.DS_Store"):
        (tmp_path / "classify" / name).touch()
    model = resolved(TENSORS / "colour.pte", preprocess={"resize": 8})
    work = choose_rows(WorkloadEntry(name="classify"), model, 0, tmp_path)
    assert {row.id for row in work.rows} == {f"0/a.{suffix}" for suffix in formats}
    assert work.buckets[0].tensors.unused_files == 3
    assert all(each in caplog.text for each in ("(0/a.heic): a row is", "(0/a.txt): the model takes no", "(b.png)"))


def test_the_rows_of_a_quantized_input_are_quantized_by_the_files_scale(tmp_path):
    maker = resolved(KINDS / "quantized-outputs/int8.pte").input_maker()
    codes = np.load(KINDS / "quantized-outputs/in.npy")
    scale, zero_point, *_ = maker.interface.tensors[0].quantization
    np.save(tmp_path / "a.npy", (codes.astype(float) - zero_point + 0.3) * scale)
    assert (arrays(maker.from_files([tmp_path / "a.npy"]))[0] == codes).all()


def test_a_cast_that_would_overflow_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.full((1, 4), 1e300))
    with pytest.raises(ExecubenchError, match="Convert it"):
        resolved(PROGRAMS / "classifier.pte").input_maker().from_files([tmp_path / "a.npy"])
