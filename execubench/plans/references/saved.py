"""Outputs that numpy has saved, as a reference: one file for one set of inputs, or a folder with one for each."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

import numpy as np

from execubench.common.files import MIB
from execubench.engines.tensors import MAX_KEPT_BYTES
from execubench.errors import ExecubenchError
from execubench.models.arrays import Array, load_arrays
from execubench.models.tensor_task import TensorTask

SUFFIXES = (".npy", ".npz")
# Saved as float64, the most that a job keeps of one-byte outputs.
MAX_FILE_BYTES = 8 * MAX_KEPT_BYTES


def names_saved_outputs(spelling: str) -> bool:
    path = Path(spelling).expanduser()
    files = path.rglob("*") if path.is_dir() else [path]
    return any(file.suffix.lower() in SUFFIXES for file in files)


class SavedOutputs:
    name = "saved outputs"

    def __init__(self, path: Path) -> None:
        self._path = path

    def outputs(self, tasks: Mapping[str, TensorTask]) -> list[list[Array]]:
        if any(task.is_seeded for task in tasks.values()):
            raise ExecubenchError("Saved outputs need the inputs that they came from. Pass those with --input.")
        if self._path.is_dir():
            return [_read(self._file_for(name)) for name in tasks]
        if len(tasks) > 1:
            raise ExecubenchError(
                f"{self._path.name} is for one input, and there are {len(tasks)}. Name a folder with a file for each."
            )
        return [_read(self._path)]

    def _file_for(self, input_name: str) -> Path:
        candidates = [self._path / PurePosixPath(input_name).with_suffix(suffix) for suffix in SUFFIXES]
        found = next(filter(Path.is_file, candidates), None)
        if found is None:
            raise ExecubenchError(f"The reference has no outputs for {input_name}. Save them as {candidates[0]}.")
        return found


def _read(file: Path) -> list[Array]:
    """Read the first output from a .npy file, or several in their order from a .npz file."""
    if not file.is_file():
        raise ExecubenchError(f"{file} is not a file. Check the path of the reference.")
    try:
        if _unpacked_bytes(file) > MAX_FILE_BYTES:
            raise ExecubenchError(f"{file.name} holds over {MAX_FILE_BYTES // MIB} MiB. Compare a smaller output.")
        arrays = load_arrays(file)
    except (ValueError, OSError, BadZipFile):
        arrays = []
    if not arrays or not all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in arrays):
        raise ExecubenchError(f"{file.name} holds no numbers as numpy.save or numpy.savez writes them. Save it again.")
    return arrays


def _unpacked_bytes(file: Path) -> int:
    if file.suffix.lower() == ".npy":
        return file.stat().st_size
    with ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())
