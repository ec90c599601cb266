"""Loads ExecuTorch's native code. Run as a program, it writes what this environment holds to a JSON file."""

import json
import os
import sys
import warnings
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

KERNEL_LIBRARIES = {
    "extension/llm/custom_ops": "*custom_ops_aot_lib.*",
    "kernels/quantized": "*quantized_ops_aot_lib.*",
}


@cache
def bindings() -> Any:
    """ExecuTorch's Python bindings, with the LLM and quantized kernels registered."""
    # torch's own threads would compete with ExecuTorch's pool, and by more on some versions than on others.
    # set_num_threads alone holds only for the calling thread.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import executorch
    import torch

    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):
        from executorch.extension.pybindings import portable_lib

    # Importing the kernels' Python packages would also pull in torch's compiler, which takes seconds.
    for root in executorch.__path__:
        for folder, pattern in KERNEL_LIBRARIES.items():
            for library in Path(root, folder).glob(pattern):
                torch.ops.load_library(library)
    return portable_lib


def facts() -> dict[str, Any]:
    import torch

    backends = sorted(bindings()._get_registered_backend_names())
    return {"executorch": version("executorch"), "torch": str(torch.__version__), "backends": backends}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(facts()))
