"""What a model that is no LLM can be held against: another .pte, a program of PyTorch's, or saved outputs."""

import json
import logging
import re
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from execubench.common.child import open_channel
from execubench.common.files import write_text
from execubench.common.hashing import remembered_sha256, sha256_json
from execubench.common.locations import cache_dir
from execubench.devices.host import default_threads
from execubench.engines.requests import Execute
from execubench.engines.tensors import run_request
from execubench.engines.wire.runner import LOAD_TIMEOUT_S
from execubench.environments import ensure_runtime
from execubench.errors import ExecubenchError
from execubench.models.arrays import cached_values, is_cached, kept, kept_array, load_arrays
from execubench.models.interface import Input
from execubench.models.reference import TensorReference
from execubench.models.tensor_inputs import ARRAY_SUFFIXES, fitted_input, scalar_input
from execubench.models.tensor_task import Signature, TensorTask, input_file
from execubench.options import Option
from execubench.plans.references import HostProgram, names_a_program, names_a_torch_program
from execubench.pte.method import WIDTHS, Value
from execubench.schemas.plan import ModelEntry
from execubench.schemas.protocol import MEASUREMENT_VERSION
from execubench.workloads.sources import data_files, warn_left_out

log = logging.getLogger(__name__)

Run = Callable[[str, TensorTask], list[Signature]]
"""Takes a row's name and its task."""


def open_tensor_reference(spelling: str) -> TensorReference:
    path = Path(spelling).expanduser()
    if names_a_program(spelling):
        return ProgramReference(spelling)
    if names_a_torch_program(spelling):
        return TorchReference(path)
    if any(file.suffix.lower() in ARRAY_SUFFIXES for file in (path.rglob("*") if path.is_dir() else [path])):
        return SavedOutputs(path)
    raise ExecubenchError(
        f"{spelling} can't be the reference of a model that is no LLM. Name another .pte, a .pt2 file of "
        "torch.export.save, or its outputs: a .npy or .npz file, or a folder of those."
    )


class _Computed(ABC):
    """A reference that runs on this machine, once for each set of rows."""

    name: str
    identity: str
    """It changes whenever the outputs could."""

    @abstractmethod
    def _loaded(self, first: TensorTask) -> AbstractContextManager[Run]: ...

    def outputs(self, tasks: Mapping[str, TensorTask]) -> Iterator[list[Signature]]:
        first = next(iter(tasks.values()))
        key = [self.identity, MEASUREMENT_VERSION, first.method, [task.source_data for task in tasks.values()]]
        file = cache_dir("references") / f"{sha256_json(key)}.json"
        if rows := _from_cache(file):
            yield from rows
            return
        log.info("Running the reference, %s, on %d inputs (once)", self.name, len(tasks))
        with self._loaded(first) as run:
            for name, task in tasks.items():
                rows.append(run(name, task))
                yield rows[-1]
        data = [[each.as_data() for each in row] for row in rows]
        write_text(file, json.dumps({"sha256": sha256_json(data), "rows": data}))

    def _inputs(self, name: str, task: TensorTask, wanted: Sequence[Input]) -> list[Signature]:
        """Make its tensors from what the model's were made from."""
        sources = [each for each in task.sources if each.sha256]
        advice = "Save its outputs with numpy.save, and name those."
        if len(sources) != len(wanted):
            raise ExecubenchError(
                f"The reference {self.name} takes other inputs than the model: {len(wanted)} tensors. {advice}"
            )
        try:
            return [fitted_input(cached_values(each), to, name) for each, to in zip(sources, wanted, strict=True)]
        except ExecubenchError as error:
            cause = str(error).partition(" Convert it")[0]
            raise ExecubenchError(
                f"The reference {self.name} takes other inputs than the model: {cause} {advice}"
            ) from None


def _from_cache(file: Path) -> list[list[Signature]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        found = json.loads(file.read_bytes())
        hashes = (each["sha256"] for row in found["rows"] for each in row)
        if found["sha256"] == sha256_json(found["rows"]) and all(map(is_cached, hashes)):
            return [[Signature(**each) for each in row] for row in found["rows"]]
    return []


class ProgramReference(_Computed):
    def __init__(self, spelling: str) -> None:
        self._program = HostProgram(ModelEntry(model=spelling))
        self.name = self._program.name
        self.identity = self._program.identity

    @contextmanager
    def _loaded(self, first: TensorTask) -> Iterator[Run]:
        model = self._program.model
        interface = model.interface(first.method if first.method in model.program.methods else None)
        methods = [interface.method]

        def run(name: str, task: TensorTask) -> list[Signature]:
            tensors = iter(self._inputs(name, task, interface.tensors))
            inputs = [next(tensors) if each.value.dtype else scalar_input(each.value) for each in interface.inputs]
            staged = {each.sha256: str(input_file(each.sha256)) for each in inputs if each.sha256}
            request = Execute(interface.method, inputs, (), executions=1, warmups=0)
            _, replies, _ = run_request(runner, methods, request, staged, LOAD_TIMEOUT_S)
            if interface.has_state:
                runner.call("reset", LOAD_TIMEOUT_S)
            return [
                kept(reply.payload, replace(output, shape=reply.values["shape"]))
                for output, reply in zip(interface.outputs, replies, strict=True)
                if output and output.role != "changed_input"
            ]

        with self._program.loaded(methods) as runner:
            yield run


class TorchReference(_Computed):
    """A file of torch.export.save. PyTorch runs it, in ExecuTorch's environment."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ExecubenchError(f"{path} is not a file. Check the path of the reference.")
        if not zipfile.is_zipfile(path):
            raise ExecubenchError(
                f"{path.name} is cut short, or is no exported program. Write it with torch.export.save."
            )
        self._path = path.absolute()
        self._runtime = ensure_runtime()
        self.name = f"{path.stem} (PyTorch)"
        self.identity = sha256_json([remembered_sha256(path), self._runtime.lock_sha256, self._runtime.torch])

    @contextmanager
    def _loaded(self, first: TensorTask) -> Iterator[Run]:
        def run(name: str, task: TensorTask) -> list[Signature]:
            shapes = [each.shape for each in task.sources if each.sha256]
            wanted = [_input_of(each["dtype"], each["rank"], shape) for each, shape in zip(taken, shapes, strict=False)]
            inputs = self._inputs(name, task, wanted + [wanted[0]] * (len(taken) - len(wanted)))
            files = [
                {"dtype": each.dtype, "shape": each.shape, "file": str(input_file(str(each.sha256)))} for each in inputs
            ]
            try:
                outputs = channel.call({"command": "run", "inputs": files, "folder": folder}, LOAD_TIMEOUT_S)
            except ExecubenchError as error:
                raise ExecubenchError(f"The reference {self.name} can't run {name}. {error}") from None
            return [
                kept(Path(folder, str(index)).read_bytes(), Signature(**each)) for index, each in enumerate(outputs)
            ]

        with (
            tempfile.TemporaryDirectory(prefix="execubench-reference-") as folder,
            open_channel(self._runtime.python, "execubench.isolated.exported_program", "PyTorch", {}) as channel,
        ):
            try:
                request = {"command": "load", "file": str(self._path), "threads": default_threads()}
                taken = channel.call(request, LOAD_TIMEOUT_S)
            except ExecubenchError as error:
                raise ExecubenchError(
                    f"Can't load {self._path.name}. Write it with torch.export.save of torch {self._runtime.torch}, "
                    f"or save its outputs with numpy.save. {error}"
                ) from None
            yield run


def _input_of(dtype: str, rank: int, shape: Sequence[int]) -> Input:
    """Describe an input of PyTorch's, which checks the shape itself."""
    return Input(Value("tensor", dtype, tuple(shape) if len(shape) == rank else (0,) * rank))


class SavedOutputs:
    """Outputs that numpy has saved: one file for one set of inputs, or a folder with one for each."""

    name = "saved outputs"

    def __init__(self, path: Path) -> None:
        self._path = path

    def outputs(self, tasks: Mapping[str, TensorTask]) -> Iterator[list[Signature]]:
        if any(task.is_seeded for task in tasks.values()):
            raise ExecubenchError(f"Saved outputs need the inputs that they came from. Pass those with {Option.INPUT}.")
        if not self._path.is_dir() and len(tasks) > 1:
            raise ExecubenchError(
                f"{self._path.name} is for one input, and there are {len(tasks)}. Name a folder with a file for each."
            )
        files = self._files_for(tasks) if self._path.is_dir() else [self._path]
        names = None
        for file in files:
            outputs = _read(file)
            names = names or [each.name for each in outputs]
            if len(outputs) != len(names) or {each.name for each in outputs} != set(names):
                raise ExecubenchError(f"{file.name} holds other outputs than {files[0].name}. Save the same in each.")
            yield outputs

    def _files_for(self, tasks: Mapping[str, TensorTask]) -> list[Path]:
        saved = data_files(self._path)
        used: dict[str, str] = {}
        for name in tasks:
            stems = (name, str(PurePosixPath(name).with_suffix("")))
            found = next((stem + suffix for stem in stems for suffix in ARRAY_SUFFIXES if stem + suffix in saved), None)
            if found is None:
                raise ExecubenchError(
                    f"The reference has no outputs for {name}. Save them as {self._path / stems[1]}.npy."
                )
            if found in used:
                raise ExecubenchError(f"{found} could be for {used[found]} or for {name}. Rename one of the inputs.")
            used[found] = name
        warn_left_out(self._path, {name: "no row has an input of that name" for name in saved if name not in used})
        return [saved[name] for name in used]


def _read(file: Path) -> list[Signature]:
    """Read the first output from a .npy file, or several from a .npz file."""
    if not file.is_file():
        raise ExecubenchError(f"{file} is not a file. Check the path of the reference.")
    arrays = load_arrays(file)
    # That is how numpy saves the bfloat16 of ml_dtypes.
    arrays = {name: each.view("uint16") if each.dtype.str == "|V2" else each for name, each in arrays.items()}
    if not arrays or not all(each.dtype.name in WIDTHS for each in arrays.values()):
        raise ExecubenchError(f"{file.name} holds no numbers as numpy.save or numpy.savez writes them. Save it again.")
    return [
        replace(kept_array(array), name=None if re.fullmatch(r"(arr_[0-9]+)?", name) else name)
        for name, array in arrays.items()
    ]
