"""Runs a program that torch.export saved, on raw tensors in files. Loading one can run code that it holds."""

import importlib
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from execubench.common.child import serve

# They register the operators of quantized programs.
OPERATOR_MODULES = ("torch.ao.quantization.fx._decomposed", "torchao.quantization")


class ProgramCommands:
    def load(self, file: str, threads: int) -> list[dict[str, Any]]:
        """Load the program, and return the type and rank of each tensor that it takes."""
        torch.set_num_threads(threads)
        _register_what_it_names(Path(file))
        program = torch.export.load(file)
        self._module = program.module()
        self._in_spec = program.call_spec.in_spec
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
        arguments = [each.arg for each in program.graph_signature.input_specs if each.kind == InputKind.USER_INPUT]
        self._inputs = [each.value if hasattr(each, "value") else examples[each.name] for each in arguments]
        self._state = [(buffer, buffer.clone()) for buffer in self._module.buffers()]
        self._versions = [buffer._version for buffer, _ in self._state]
        tensors = (each for each in self._inputs if isinstance(each, torch.Tensor))
        return [{"dtype": _type_name(each), "rank": each.dim()} for each in tensors]

    def run(self, inputs: list[dict[str, Any]], folder: str) -> list[dict[str, Any]]:
        """Run it from its saved state, and write each tensor that it gives to a file that is named by its place."""
        for index, (buffer, saved) in enumerate(self._state):
            if buffer._version != self._versions[index]:
                self._versions[index] = buffer.copy_(saved)._version
        given = iter(inputs)
        leaves = [_read(**next(given)) if isinstance(each, torch.Tensor) else each for each in self._inputs]
        arguments, keywords = pytree.tree_unflatten(leaves, self._in_spec)
        outputs: list[dict[str, Any]] = []
        for path, output in pytree.tree_flatten_with_path(self._module(*arguments, **keywords))[0]:
            if isinstance(output, torch.Tensor):
                output.contiguous().reshape(-1).view(torch.uint8).numpy().tofile(Path(folder, str(len(outputs))))
                name = ".".join(str(each.key) for each in path if hasattr(each, "key"))
                outputs.append({"dtype": _type_name(output), "shape": list(output.shape), "name": name or None})
        return outputs


def _register_what_it_names(file: Path) -> None:
    """Import what defines the program's quantized operators, and the classes of transformers that it returns."""
    with zipfile.ZipFile(file) as archive:
        graph = b"".join(archive.read(name) for name in archive.namelist() if re.search(r"models/[^/]+\.json$", name))
    modules = {each.decode() for each in re.findall(rb'"(transformers(?:\.\w+)+)\.\w+\\*"', graph.replace(b" ", b""))}
    if b"quantized_decomposed" in graph or b"torchao" in graph:
        modules.update(OPERATOR_MODULES)
    for module in sorted(modules):
        with suppress(ImportError):  # Loading then says what is missing, if it matters.
            importlib.import_module(module)


def _type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _read(dtype: str, shape: list[int], file: str) -> Any:
    return torch.from_numpy(np.fromfile(file, np.uint8)).view(getattr(torch, dtype)).reshape(shape)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    commands = ProgramCommands()
    serve(lambda request: getattr(commands, request.pop("command"))(**request))
