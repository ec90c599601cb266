"""A method's inputs as raw files: seeded, or from the user's own arrays, images and texts."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from execubench.common.files import MIB, read_user_text
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.arrays import (
    REAL_TYPES,
    Array,
    as_array,
    bits_type,
    decoded,
    encoded,
    kept_array,
    kept_input,
    load_arrays,
)
from execubench.models.images import IMAGE_SUFFIXES, image_input, takes_an_image
from execubench.models.interface import Input, Interface, role_by_name
from execubench.models.seeded import content_of, seeded_array, shapes_at
from execubench.models.tensor_task import USERS_FILES, Signature, TensorTask
from execubench.models.tokenizer import Tokenizer
from execubench.pte.method import WIDTHS, Value
from execubench.schemas.plan import Preprocess
from execubench.schemas.workload import Seeded

MAX_INPUT_BYTES = 1024 * MIB
MAX_TEXT_BYTES = MIB
SCALAR_KINDS = ("int", "float", "bool", "none")
ARRAY_SUFFIXES = (".npy", ".npz")
RAW_SUFFIXES = (".bin", ".raw")
TEXT_SUFFIX = ".txt"
TEXT_ROLES = {"tokens", "mask", "segments", "positions"}


@dataclass
class InputMaker:
    """Makes the tasks of one method. A scalar has the value that the export fixed."""

    interface: Interface
    preprocess: Preprocess | None = None
    open_tokenizer: Callable[[], Tokenizer] | None = None
    cut_texts: list[str] = field(default_factory=list)
    """The names of the files whose text was longer than the method takes."""

    def __post_init__(self) -> None:
        for index, value in enumerate(each.value for each in self.interface.inputs):
            is_possible = value.dtype in WIDTHS and value.bytes <= MAX_INPUT_BYTES and value.dynamism != "unbounded"
            if not (is_possible or value.kind in SCALAR_KINDS):
                raise NotApplicableError(
                    f"Input {index} of {self.interface.method} is {value}. "
                    "Only scalars, and bounded tensors up to 1 GiB, can be given."
                )

    @property
    def seeded_contents(self) -> list[Seeded]:
        return [content_of(each, self.interface.has_state, self.preprocess) for each in self.interface.tensors]

    def seeded(self, seed: int, size: str | None = None) -> TensorTask:
        random = np.random.RandomState(seed % 2**32)  # Its stream is frozen, so any numpy repeats it.
        wanted = zip(self.interface.tensors, self.seeded_contents, shapes_at(self.interface, size), strict=True)
        arrays = [
            _saved_for(each, seeded_array(each, content, shape, random, self.preprocess))
            for each, content, shape in wanted
        ]
        return self._task([("The seeded input", each) for each in arrays], f"seeded with {seed}")

    def from_files(self, files: Sequence[Path]) -> TensorTask:
        """Take a file for each tensor, or one that gives them all: a .npz, a text, or an image with its mask."""
        for path in files:
            if not path.is_file():
                raise ExecubenchError(f"{path} is not a file. Check the path of the input.")
        tensors = self.interface.tensors
        suffix = files[0].suffix.lower() if len(files) == 1 else ""
        if suffix == TEXT_SUFFIX:
            arrays = self._from_text(files[0])
        elif suffix == ".npz":
            arrays = list(map(_saved_for, tensors, self._in_order(_arrays_in(files[0]), files[0].name)))
        elif suffix in IMAGE_SUFFIXES and self._takes_images:
            image = image_input(files[0], tensors[0], self.preprocess)
            arrays = [image, *(np.ones((1, *each.value.shape[1:]), np.int64) for each in tensors[1:])]
        elif len(files) == len(tensors):
            return self._task(
                [(path.name, self._from_file(path, each)) for path, each in zip(files, tensors, strict=True)]
            )
        else:
            raise ExecubenchError(f"{self._takes()}. Give a file for each, or one .npz file with them all.")
        return self._task([(files[0].name, each) for each in arrays])

    def why_no_row(self, file: Path) -> str | None:
        """Say why a file of a data folder is not of a kind that could be a row."""
        suffix = file.suffix.lower()
        if suffix == TEXT_SUFFIX:
            return None if self._takes_text else "the model takes no text"
        if suffix in IMAGE_SUFFIXES:
            return None if self._takes_images else "the model takes no single image"
        if suffix in (".npy", *RAW_SUFFIXES) and len(self.interface.tensors) != 1:
            return f"the model takes {len(self.interface.tensors)} tensors, which need one .npz file"
        return None if suffix in (*ARRAY_SUFFIXES, *RAW_SUFFIXES) else "a row is a .npy, .npz or .txt file, or an image"

    def _task(self, arrays: Sequence[tuple[str, Array]], origin: str = USERS_FILES) -> TensorTask:
        """``arrays`` has the numbers of each tensor, with the name of what they came from."""
        unused = iter(arrays)
        inputs = []
        sources = []
        for wanted in self.interface.inputs:
            if wanted.value.kind == "tensor":
                name, array = next(unused)
                given = fitted_input(array, wanted, name)
                is_same = given.dtype == array.dtype.name
                sources.append(replace(given, bound=None) if is_same else kept_array(array.reshape(given.shape)))
            else:
                given = scalar_input(wanted.value)
                sources.append(given)
            inputs.append(given)
        interface = self.interface
        return TensorTask(interface.method, inputs, sources, interface.outputs, origin, interface.has_state)

    def _takes(self) -> str:
        tensors = self.interface.tensors
        listed = ", ".join(str(each.value) for each in tensors)
        return f"{self.interface.method} takes {len(tensors)} tensor inputs ({listed})"

    @cached_property
    def _takes_images(self) -> bool:
        tensors = self.interface.tensors
        return bool(tensors) and takes_an_image(tensors[0]) and all(each.role == "mask" for each in tensors[1:])

    @cached_property
    def _takes_text(self) -> bool:
        roles = [each.role for each in self.interface.tensors]
        shapes = {each.value.shape for each in self.interface.tensors}
        return roles.count("tokens") == 1 and set(roles) <= TEXT_ROLES and len(shapes) == 1

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        assert self.open_tokenizer
        return self.open_tokenizer()

    def _from_text(self, path: Path) -> list[Array]:
        """Tokenize a text as transformers does. A static input is padded, and its mask says so."""
        if not self._takes_text:
            raise ExecubenchError(f"{path.name} is a text, and {self._takes()}. Give it .npy or .npz files.")
        value = self.interface.tensors[0].value
        text = read_user_text(path, MAX_TEXT_BYTES).strip()
        if not text:
            raise ExecubenchError(f"{path.name} is empty. Write its text, or remove it.")
        tokens, was_cut = self._tokenizer.encode_input(text, value.shape[-1])
        if was_cut:
            self.cut_texts.append(path.name)
        length = value.shape[-1] if value.dynamism == "static" else len(tokens)
        by_role = {
            "tokens": np.array(tokens + [self._tokenizer.padding_id] * (length - len(tokens)), np.int64),
            "mask": (np.arange(length) < len(tokens)).astype(np.int64),
            "segments": np.zeros(length, np.int64),
            "positions": np.arange(length, dtype=np.int64),
        }
        return [by_role[each.role] for each in self.interface.tensors]

    def _in_order(self, arrays: Mapping[str, Array], name: str) -> list[Array]:
        """Match a .npz file's arrays by the inputs' names, or by the usual names of their roles, or else in order."""
        tensors = self.interface.tensors
        if {each.name for each in tensors} == arrays.keys():
            return [arrays[str(each.name)] for each in tensors]
        by_role = {role_by_name(key): array for key, array in arrays.items()}
        roles = [each.role for each in tensors]
        if len(by_role) == len(arrays):
            if "segments" not in roles and not np.any(by_role.get("segments", 1)):
                del by_role["segments"]  # A tokenizer gives these zeros, which a model that takes none assumes.
            if len(by_role) == len(roles) and by_role.keys() == set(roles):
                return [by_role[role] for role in roles]
        if len(arrays) != len(tensors):
            raise ExecubenchError(f"{name} holds {len(arrays)} arrays, and {self._takes()}. Save one for each.")
        return list(arrays.values())

    def _from_file(self, path: Path, wanted: Input) -> Array:
        value = wanted.value
        if path.suffix.lower() in IMAGE_SUFFIXES:
            return image_input(path, wanted, self.preprocess)
        if path.suffix.lower() in ARRAY_SUFFIXES:
            array, *others = _arrays_in(path).values()
            if others:
                raise ExecubenchError(f"{path.name} holds several arrays. Give it alone, or give a .npy file for each.")
            return _saved_for(wanted, array)
        if (size := path.stat().st_size) != value.bytes:
            advice = " Save a smaller one as .npy, which holds its shape." if value.dynamism == "bounded" else ""
            raise ExecubenchError(
                f"{path.name} has {size:,} bytes, and the input {value} takes {value.bytes:,}.{advice}"
            )
        return _saved_for(wanted, as_array(str(value.dtype), path.read_bytes()).reshape(value.shape))


def _saved_for(wanted: Input, array: Array) -> Array:
    scale, zero_point = wanted.quantization[:2] if wanted.quantization else (None, None)
    return decoded(array, str(wanted.value.dtype), scale, zero_point)


def scalar_input(value: Value) -> Signature:
    number = int(value.scalar) if isinstance(value.scalar, bool) else value.scalar
    return Signature(value.kind, (), scalar="" if number is None else repr(number))


def fitted_input(array: Array, wanted: Input, name: str) -> Signature:
    """Keep an array as an input. It may lack the axis of a batch of one."""
    value = wanted.value
    shape = (1, *array.shape) if array.ndim == len(value.shape) - 1 else array.shape
    data = encoded(array, wanted) if _fits(shape, value) else None
    if data is None:
        dtype = str(value.dtype)
        bits = (
            "" if dtype in REAL_TYPES or dtype.startswith("complex") else f", as {bits_type(dtype)} with the same bits"
        )
        raise ExecubenchError(
            f"{name} holds {array.dtype.name}{list(array.shape)}, and the input is {value}. Convert it{bits}."
        )
    if wanted.table_rows and array.size and not -wanted.table_rows <= array.min() <= array.max() < wanted.table_rows:
        raise ExecubenchError(
            f"{name} gives ids from {array.min()} to {array.max()}, and the model's table has {wanted.table_rows:,} "
            "rows. Check the tokenizer, and the order of the inputs."
        )
    return kept_input(data, value, shape)


def _fits(shape: tuple[int, ...], value: Value) -> bool:
    if value.dynamism == "static" or len(shape) != len(value.shape):
        return shape == value.shape
    return 0 not in shape and all(map(operator.le, shape, value.shape))


def require_sound_arrays(inputs: Iterable[str]) -> None:
    """Refuse a damaged .npy or .npz file. This needs no model, so it can be done before anything is started."""
    for path in (Path(each).expanduser() for each in inputs):
        if path.suffix.lower() in ARRAY_SUFFIXES and path.is_file():
            _arrays_in(path)


def _arrays_in(path: Path) -> dict[str, Array]:
    arrays = load_arrays(path)
    if not arrays:
        raise ExecubenchError(f"{path.name} is no array as numpy.save or numpy.savez writes it. Save it again.")
    return arrays
