"""Asks Qualcomm's libQnnSystem what the graphs of context binaries need, and prints that as JSON.

Arguments: the library, the file, and START:SIZE for each context. A context stays opaque: only the structures of the
library's own interface are read.
"""

import ctypes
import json
import mmap
import struct
import sys
from pathlib import Path
from typing import Any

POINTER = ctypes.c_void_p
STATUS = ctypes.c_uint64
HTP = 6
# The 64-bit layouts, with only the fields that are used.
# The major version of its interface; then `create` and `getMetadata`.
PROVIDER = struct.Struct("<16xI12xQ8xQ")
# Version, backend, the number of graphs, and where they are.
BINARY_INFO = struct.Struct("<I4xI84xI4xQ")
# Version, and the size and the address of its backend's data.
GRAPH_INFO = struct.Struct("<I60xI4xQ8x")
# Version and spill-fill; then version, I/O, operator data, constants, DDR tensors and shared weights.
HTP_GRAPH = struct.Struct("<I4xQ24xI28xQQQQQ")
INFO_VERSION = 3
MAX_GRAPHS = 4096


def read(layout: struct.Struct, address: int | None) -> tuple[Any, ...]:
    if not address:
        sys.exit("It gave no data.")
    return layout.unpack(ctypes.string_at(address, layout.size))


def require_success(status: int, call: str) -> None:
    if status:
        sys.exit(f"Its {call} gave error {status}.")


def interface(library: str) -> tuple[Any, Any]:
    """Return the library's functions `create` and `getMetadata`."""
    get_providers = ctypes.CDLL(library).QnnSystemInterface_getProviders
    get_providers.restype = STATUS
    providers = ctypes.POINTER(POINTER)()
    count = ctypes.c_uint32()
    require_success(get_providers(ctypes.byref(providers), ctypes.byref(count)), "getProviders")
    for index in range(count.value):
        major, create, get_metadata = read(PROVIDER, providers[index])
        if major == 1 and get_metadata:
            metadata_type = ctypes.CFUNCTYPE(STATUS, POINTER, POINTER, ctypes.c_uint64, POINTER)
            return ctypes.CFUNCTYPE(STATUS, POINTER)(create), metadata_type(get_metadata)
    sys.exit("It has no getMetadata of interface version 1.")


def graph_sizes(address: int) -> dict[str, int]:
    version, size, data = read(GRAPH_INFO, address)
    if version != INFO_VERSION or size < HTP_GRAPH.size:
        sys.exit("It gave a graph in a form that execubench does not know.")
    first_version, spill_fill, second_version, *sizes = read(HTP_GRAPH, data)
    if (first_version, second_version) != (1, 2):
        sys.exit("It gave a graph's sizes in a form that execubench does not know.")
    names = ("io_tensors", "op_data", "constants", "ddr_tensors", "shared_weights")
    return dict(zip(names, sizes, strict=True), spill_fill=spill_fill)


def context_graphs(functions: tuple[Any, Any], address: int, size: int) -> list[dict[str, int]]:
    create, get_metadata = functions
    handle = POINTER()
    info = POINTER()
    require_success(create(ctypes.byref(handle)), "create")
    require_success(get_metadata(handle, address, size, ctypes.byref(info)), "getMetadata")
    version, backend, count, graphs = read(BINARY_INFO, info.value)
    if version != INFO_VERSION or backend != HTP or not 0 < count <= MAX_GRAPHS:
        sys.exit("It gave no graphs for the HTP in a form that execubench knows.")
    return [graph_sizes(graphs + index * GRAPH_INFO.size) for index in range(count)]


def main(library: str, file: str, *contexts: str) -> None:
    try:
        functions = interface(library)
    except (OSError, AttributeError) as error:
        sys.exit(f"It can't be loaded: {error}.")
    with Path(file).open("rb") as opened:
        data = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
    base = ctypes.addressof(ctypes.c_char.from_buffer(data))
    extents = [each.partition(":") for each in contexts]
    print(json.dumps([context_graphs(functions, base + int(start), int(size)) for start, _, size in extents]))


if __name__ == "__main__":
    main(*sys.argv[1:])
