"""What a method's inputs and outputs mean. Every workload on tensors, every reference and `compare` go by this.

A .pte states types, shapes and sometimes names and scales. The rest is read from its instructions, or is the usual
meaning of such a shape.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from execubench.models.tensor_task import OutputRole, Signature
from execubench.pte.dataflow import Dataflow, read_dataflow
from execubench.pte.method import DTYPES, Method, Value
from execubench.pte.program import Program

InputRole = Literal["tokens", "mask", "segments", "positions", "ids", "image", "other"]
"""`ids` index a table, but are no text."""

FLOATS = ("float16", "bfloat16", "float32", "float64")
INDICES = ("int32", "int64")
NARROW = ("int8", "uint8", "int16", "uint16")
IMAGE_CHANNELS = (1, 3)
MIN_IMAGE_SIDE = 4
MAX_SEGMENTS = 16
MAX_MAP_CLASSES = 256
MAX_NAME_CHARACTERS = 40
ROLE_NAMES: dict[InputRole, str] = {
    "mask": r"mask",
    "segments": r"token_type|type_ids|segment",
    "positions": r"position",
    "tokens": r"^(input_?)?(ids|tokens|token_ids|word_ids)$",
}
SCORE_NAMES = re.compile(r"logit|prob|score", re.IGNORECASE)
OTHER_NAMES = re.compile(r"embed|hidden|feat|pool|box|state|cache|key|attention|depth|image", re.IGNORECASE)
# Scores over classes come out of none of these.
NOT_SCORING = ("aten::topk", "aten::sort", "aten::native_layer_norm", "aten::embedding")


class Quantization(NamedTuple):
    """Each value is (element - zero_point) * scale. The elements lie within the limits, where those are stated."""

    scale: float
    zero_point: int
    lowest: int | None
    highest: int | None


class ImageLayout(NamedTuple):
    channels_first: bool
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Input:
    value: Value
    name: str | None = None
    role: InputRole = "other"
    table_rows: int | None = None
    """Of the table that it indexes."""
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Interface:
    method: str
    inputs: Sequence[Input]
    outputs: Sequence[Signature | None]
    """None for one that is no tensor."""
    has_state: bool = False

    @property
    def tensors(self) -> list[Input]:
        return [each for each in self.inputs if each.value.kind == "tensor"]


def interface_of(pte: Path, program: Program, method: Method) -> Interface:
    flow = read_dataflow(pte, method.name)
    quantized = _quantization(program, method, "input", method.inputs)
    roles = _input_roles(method, flow)
    rows = {place: table.rows for place, table in flow.tables.items()}
    rows = {place: program.number("get_vocab_size") or 0 for place, role in roles.items() if role == "tokens"} | rows
    inputs = [
        Input(value, name, roles.get(place, "other"), rows.get(place) or None, quantized.get(place))
        for place, (value, name) in enumerate(zip(method.inputs, flow.input_names, strict=True))
    ]
    return Interface(method.name, inputs, _outputs(program, method, flow, inputs), flow.has_state)


def role_by_name(name: str | None) -> InputRole | None:
    return next((role for role, pattern in ROLE_NAMES.items() if re.search(pattern, (name or "").lower())), None)


def image_layout(value: Value) -> ImageLayout | None:
    """Return the layout of a tensor that can hold an image, or several."""
    shape = value.shape[1:] if len(value.shape) == 4 else value.shape
    if len(shape) == 3 and shape[0] in IMAGE_CHANNELS:
        return ImageLayout(True, *shape)
    if len(shape) == 3 and shape[2] in IMAGE_CHANNELS:
        return ImageLayout(False, shape[2], shape[0], shape[1])
    return None


def without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _quantization(program: Program, method: Method, side: str, values: Sequence[Value]) -> dict[int, Quantization]:
    """Return what ExecuTorch's QuantizeInputs or QuantizeOutputs stated, by the place of the tensor.

    The latter counts the buffers that a method changes among its outputs, and the file leaves those out.
    """
    has_own = any(name.startswith(f"{method.name}_{side}") for name in program.metadata)
    is_main = method.name == "forward" or len(program.methods) == 1
    prefix = f"{method.name}_{side}" if has_own or not is_main else side
    stated = {}
    types = {}
    for name, constants in program.metadata.items():
        found = re.fullmatch(rf"({re.escape(prefix)}([0-9]{{1,6}}))_scale", name)
        if found and len(constants) == 1 and isinstance(scale := constants[0], float) and 0 < scale < float("inf"):
            numbers = [program.number(f"{found[1]}_{key}") for key in ("zp", "quant_min", "quant_max", "dtype")]
            stated[int(found[2])] = Quantization(scale, numbers[0] or 0, numbers[1], numbers[2])
            types[int(found[2])] = DTYPES[numbers[3]][0] if numbers[3] in DTYPES else None
    codes = {place: value.dtype for place, value in enumerate(values) if "int" in (value.dtype or "")}
    for shift in range(min(stated, default=0) + 1):
        if all(place - shift in codes and dtype in (None, codes[place - shift]) for place, dtype in types.items()):
            return {place - shift: each for place, each in stated.items()}
    return {}


def _input_roles(method: Method, flow: Dataflow) -> dict[int, InputRole]:
    tensors = {place: value for place, value in enumerate(method.inputs) if value.kind == "tensor"}
    tokens = _place_of_tokens(tensors, flow)
    roles: dict[int, InputRole] = {}
    for place, value in tensors.items():
        named = role_by_name(flow.input_names[place])
        is_like_tokens = tokens is not None and value.shape == tensors[tokens].shape
        if place == tokens:
            roles[place] = "tokens"
        elif place in flow.tables:
            roles[place] = (named or _role_by_table(value, flow.tables[place].rows)) if is_like_tokens else "ids"
        elif named and (is_like_tokens or (named == "mask" and value.dtype not in FLOATS)):
            roles[place] = named
        elif is_like_tokens and (flow.tables or value.dtype not in FLOATS):
            # Where a delegate hides the tables, the order is that of transformers.
            roles[place] = "segments" if "mask" in roles.values() else "mask"
        elif _could_mask(value, [other for at, other in tensors.items() if at < place]):
            roles[place] = "mask"
        elif (layout := image_layout(value)) and min(layout.height, layout.width) >= MIN_IMAGE_SIDE:
            roles[place] = "image" if value.dtype != "bool" else "other"
    return roles


def _place_of_tokens(tensors: Mapping[int, Value], flow: Dataflow) -> int | None:
    """It is the input with the largest table. If none can be seen, it is the first, if that has the shape of a text."""
    texts = [place for place, value in tensors.items() if value.dtype in INDICES and len(value.shape) in (1, 2)]
    if flow.tables:
        return max((place for place in texts if place in flow.tables), key=flow.tables.__getitem__, default=None)
    named = (place for place in texts if role_by_name(flow.input_names[place]) == "tokens")
    first = (place for place in texts if place == min(tensors) and len(tensors[place].shape) == 2)
    return next(named, next(first, None))


def _role_by_table(value: Value, rows: int) -> InputRole:
    if rows <= MAX_SEGMENTS and rows < value.shape[-1]:
        return "segments"
    return "positions" if value.shape[-1] <= rows <= 2**13 else "ids"


def _could_mask(value: Value, earlier: Sequence[Value]) -> bool:
    """Say whether it has a whole number for each step or pixel of an earlier input."""
    if value.dtype not in ("bool", *INDICES) or len(value.shape) < 2:
        return False
    for shape in (each.shape for each in earlier if each.dtype != value.dtype):
        if value.shape in (shape, shape[:2], shape[:-1], (*shape[:1], *shape[2:])):
            return True
    return value.dtype == "bool" and bool(earlier)


def _outputs(program: Program, method: Method, flow: Dataflow, inputs: Sequence[Input]) -> list[Signature | None]:
    quantized = _quantization(program, method, "output", method.outputs)
    own = range(flow.changed_inputs, len(method.outputs))
    results = [place for place in own if place not in flow.returned_inputs] or own
    outputs: list[Signature | None] = []
    for place, value in enumerate(method.outputs):
        if not value.dtype:
            outputs.append(None)
            continue
        output = Signature(value.dtype, value.shape, bound=None if value.dynamism == "static" else value.shape)
        if place in quantized:
            output = replace(output, scale=quantized[place].scale, zero_point=quantized[place].zero_point)
        if place not in own:
            outputs.append(replace(output, role="changed_input"))
            continue
        name = re.sub(r"[^\w.]+", "_", flow.output_names[place] or "")[:MAX_NAME_CHARACTERS]
        if not name or any(each and each.name == name for each in outputs):
            name = f"output{place - flow.changed_inputs}"
        role: OutputRole = "input"
        axis = _axis_of_classes(output, inputs)
        if place in results:
            is_scoring = _may_score(place, place == results[0], method, flow, inputs)
            role = _role_of(output, is_scoring, bool(SCORE_NAMES.search(name)), axis, inputs)
        has_axis = role == "map" and is_real(output)
        outputs.append(replace(output, name=name, role=role, class_axis=axis if has_axis else None))
    return outputs


def is_real(signature: Signature) -> bool:
    """Say whether a tensor holds magnitudes. Other whole numbers are labels, counts or switches."""
    return signature.dtype in FLOATS or signature.scale is not None


def _may_score(place: int, is_first: bool, method: Method, flow: Dataflow, inputs: Sequence[Input]) -> bool:
    """Say whether nothing but its shape or its values could rule out that an output scores classes."""
    value = method.outputs[place]
    name = flow.output_names[place] or ""
    has_labels = any(each.dtype in INDICES and each.shape == value.shape for each in method.outputs)
    is_cut_by_data = value.dynamism != "static" and all(each.value.dynamism == "static" for each in inputs)
    if flow.last_operators[place] in NOT_SCORING or has_labels or is_cut_by_data:
        return False
    if SCORE_NAMES.search(name):
        return "box" not in name.lower()
    is_hidden_state = any(value.shape[-1:] == (table.width,) for table in flow.tables.values())
    return is_first and not is_hidden_state and not OTHER_NAMES.search(name)


def _axis_of_classes(output: Signature, inputs: Sequence[Input]) -> int | None:
    """Return the axis on which a model of images would have the classes of a map: that of its image's channels."""
    layout = next((image_layout(each.value) for each in inputs if each.role == "image"), None)
    if layout is None or len(output.shape) != 4:
        return None
    return 1 if layout.channels_first else 3


def _role_of(output: Signature, may_score: bool, named: bool, axis: int | None, inputs: Sequence[Input]) -> OutputRole:
    roles = {each.role for each in inputs}
    shape = list(output.shape)
    if not is_real(output):
        sides = without_ones(shape[1:] if len(shape) > 2 else shape)
        return "map" if "image" in roles and len(sides) == 2 and min(sides) > MIN_IMAGE_SIDE else "values"
    if not may_score or not without_ones(shape):
        return "values"
    batch = next((each.value.shape[:1] for each in inputs if each.value.shape), ())
    of_one_input = without_ones(shape[1:] if tuple(shape[:1]) == batch and len(shape) > 1 else shape)
    if len(of_one_input) == 1:
        return "scores"
    if axis and len(of_one_input) == 3:
        is_a_picture = any(each.role == "image" and each.value.shape[axis - 4] == shape[axis] for each in inputs)
        return "map" if named or (shape[axis] <= MAX_MAP_CLASSES and not is_a_picture) else "values"
    return "scores" if len(shape) == 3 and len(of_one_input) == 2 and (named or "tokens" in roles) else "values"
