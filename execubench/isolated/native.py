"""Loads ExecuTorch's native code. Run as a program, it writes what this environment has to a JSON file."""

import json
import os
import sys
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

NATIVE_MODULES = ("executorch.extension.pybindings._C", "executorch.extension.pybindings._portable_lib")
KERNEL_LIBRARIES = {
    "extension/llm/custom_ops": "*custom_ops_aot_lib.*",
    "kernels/quantized": "*quantized_ops_aot_lib.*",
    # Only wheels for Arm have it, and the bindings don't link it.
    "lib": "libexecutorch_kernels_torchao.*",
}


@cache
def bindings() -> Any:
    """Return ExecuTorch's Python bindings, with the LLM and quantized kernels registered."""
    # torch's own threads would compete with ExecuTorch's pool, and by more on some versions than on others.
    # set_num_threads affects only the calling thread, and the variables count only if torch is not yet imported.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import executorch
    import torch

    torch.set_num_threads(1)
    # Their public wrapper, portable_lib, imports the whole export toolchain: seconds and 100 MiB for every job.
    module = import_module(next(name for name in NATIVE_MODULES if find_spec(name)))

    # Importing the kernels' Python packages would also pull in torch's compiler, which takes seconds.
    for root in executorch.__path__:
        for library in kernel_libraries(Path(root)):
            torch.ops.load_library(library)
    return module


def kernel_libraries(package: Path) -> list[Path]:
    return [library for folder, pattern in KERNEL_LIBRARIES.items() for library in (package / folder).glob(pattern)]


def facts() -> dict[str, Any]:
    backends = sorted(bindings()._get_registered_backend_names())
    return {"executorch": version("executorch"), "torch": version("torch"), "backends": backends}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(facts()))
