"""Tensor models against a reference, and on images. The classifier doubles its input."""

import numpy as np
import pytest
from PIL import Image

from execubench.errors import ExecubenchError
from execubench.models.arrays import as_array, as_bytes
from execubench.models.images import image_input
from execubench.models.interface import Input
from execubench.pte.method import Value
from execubench.schemas.plan import Preprocess
from tests.support import PROGRAMS
from tests.support.local_runs import cells_of

CLASSIFIER = PROGRAMS / "classifier.pte"
CONVOLUTION = PROGRAMS / "convolution.pte"


def fidelity(store, model, reference, data_dir=None, **entry):
    (cell,) = cells_of(store, {"model": str(model), "reference": str(reference), **entry}, ["fidelity"], data_dir)
    return cell


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.array([values], np.float32))
    return path


@pytest.mark.integration
def test_a_file_is_no_distance_from_itself_on_seeded_inputs(store):
    metrics = fidelity(store, CONVOLUTION, CONVOLUTION).metrics
    assert metrics["cosine"].value == pytest.approx(1)
    assert metrics["cosine"].n == 8
    assert metrics["sqnr_db"].value == 200
    assert metrics["largest_difference"].value == 0
    assert metrics["pixel_agreement"].value == 1


@pytest.mark.integration
def test_saved_outputs_give_the_figures_worked_out_by_hand(store, tmp_path):
    save(tmp_path / "data/fidelity/a.npy", [1.5, 2, 0, 0])
    save(tmp_path / "outputs/a.npy", [4, 3, 0, 0])
    save(tmp_path / "data/fidelity/b.npy", [0, 0, 0, 5.5])
    np.savez(tmp_path / "outputs/b.npz", np.array([0, 0, 0, 10.0]))
    metrics = fidelity(store, CLASSIFIER, tmp_path / "outputs", tmp_path / "data").metrics
    assert metrics["cosine"].value == pytest.approx((24 / 25 + 1) / 2)
    assert metrics["sqnr_db"].value == pytest.approx((10 * np.log10(25 / 2) + 20) / 2)
    assert metrics["largest_difference"].value == 1
    assert metrics["top1_agreement"].value == 0.5


@pytest.mark.integration
def test_a_nan_agrees_with_nothing(store, tmp_path):
    inputs = [str(save(tmp_path / "in.npy", [np.nan, 1, 0, 0]))]
    metrics = fidelity(store, CLASSIFIER, save(tmp_path / "out.npy", [2, 1, 0, 0]), inputs=inputs).metrics
    assert metrics["not_finite"].value == 1
    assert metrics["cosine"].value == 0
    assert metrics["top1_agreement"].value == 0
    assert metrics["sqnr_db"].value is None


@pytest.mark.integration
def test_a_reference_that_does_not_fit_is_refused(store, tmp_path):
    inputs = [str(save(tmp_path / "in.npy", [1, 2, 3, 4]))]
    short = save(tmp_path / "short.npy", [1, 2])
    (tmp_path / "text.npy").write_text("1,2,3,4")
    assert "has the shape [1, 4]" in fidelity(store, CLASSIFIER, short, inputs=inputs).reason
    assert "Pass those with --input" in fidelity(store, CLASSIFIER, short).reason
    assert "holds no numbers" in fidelity(store, CLASSIFIER, tmp_path / "text.npy", inputs=inputs).reason
    assert "takes other inputs" in fidelity(store, CLASSIFIER, CONVOLUTION).reason
    assert "no LLM" in fidelity(store, CLASSIFIER, "owner/repo").reason


@pytest.mark.integration
def test_classes_can_go_by_name(store, tmp_path):
    save(tmp_path / "classify/dog/a.npy", [0, 1, 0, 0])
    save(tmp_path / "classify/cat/b.npy", [0, 1, 0, 0])
    (tmp_path / "classify/classes.txt").write_bytes("cat\r\ndog\r\n".encode("utf-8-sig"))
    assert cells_of(store, CLASSIFIER, ["classify"], tmp_path)[0].metrics["accuracy"].value == 0.5


def test_bfloat16_is_rounded_to_the_nearest():
    assert as_array("bfloat16", as_bytes("bfloat16", np.array([1.003, 1.005, -2]))).tolist() == [1, 1.0078125, -2]


@pytest.fixture
def flag(tmp_path):
    """An image with a red, a green and a blue third."""
    Image.fromarray(np.eye(3, dtype=np.uint8).repeat(4, axis=0)[None].repeat(4, axis=0) * 255).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def test_an_image_is_cropped_at_its_centre_and_normalised(flag):
    preprocess = Preprocess(resize=4, mean=[0.5, 0.25, 0], std=[0.5])
    array = image_input(flag, Input(Value("tensor", "float32", (1, 3, 4, 4))), preprocess)
    assert array.shape == (1, 3, 4, 4)
    assert np.unique(array.reshape(3, -1), axis=1).ravel().tolist() == [-1, 1.5, 0]


def test_an_image_is_stretched_for_bytes_with_the_channels_last(flag):
    preprocess = Preprocess(interpolation="nearest", channels="bgr")
    array = image_input(flag, Input(Value("tensor", "uint8", (1, 2, 6, 3))), preprocess)
    assert array[0, 0, ::2].tolist() == [[0, 0, 255], [0, 255, 0], [255, 0, 0]]


def test_a_photo_is_turned_as_its_camera_was(flag):
    value = Input(Value("tensor", "uint8", (3, 4, 12)))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(flag).rotate(90, expand=True).save(flag.with_name("turned.png"), exif=exif)
    assert (
        image_input(flag.with_name("turned.png"), value, Preprocess()) == image_input(flag, value, Preprocess())
    ).all()


def test_an_image_needs_its_preprocessing_and_a_fitting_input(flag):
    value = Input(Value("tensor", "float32", (1, 3, 4, 4)))
    with pytest.raises(ExecubenchError, match="preprocess: "):
        image_input(flag, value, None)
    with pytest.raises(ExecubenchError, match="is not one image"):
        image_input(flag, Input(Value("tensor", "float32", (1, 4))), Preprocess())
    flag.write_bytes(flag.read_bytes()[:50])
    with pytest.raises(ExecubenchError, match="no image that can be read"):
        image_input(flag, value, Preprocess())
