"""What a .pte file contains, read from its tables. The weights are never touched."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from execubench.common.hashing import file_stamp
from execubench.pte.delegates import XNNPACK, QnnContext, XnnpackGraph, read_contexts, read_graphs
from execubench.pte.flatbuffer import Buffer, ByteSource, FlatTable, MalformedError, open_file
from execubench.pte.method import Constant, Method, is_constant, read_constants, read_method
from execubench.pte.storage import PTE, ByteAccount, Extent, Storage, invalid, read_header

# In order of trust. Where a file has one of the others, the last is its prefill chunk.
WINDOW_NAMES = ("get_max_context_len", "get_max_ctx_len", "get_max_seq_len")
# No file this large can be written, parsed and written again within one tick of its stamp.
MIN_REMEMBERED_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Program:
    methods: dict[str, Method]
    metadata: dict[str, list[Constant]]
    """The outputs of the methods that have neither inputs nor instructions."""
    size: int
    account: ByteAccount
    named_data: dict[str, Extent]
    graphs: dict[Extent, XnnpackGraph]
    """By blob, for the XNNPACK partitions that could be read."""
    qnn_contexts: dict[Extent, QnnContext]
    """By blob, for the QNN partitions that could be read."""
    has_old_layout: bool
    """It has no constant segment, as files from before ExecuTorch 0.4 don't."""
    has_inline_constants: bool
    holds_only_empty_constants: bool

    @property
    def backends(self) -> list[str]:
        return sorted({delegate for method in self.methods.values() for delegate in method.delegates})

    @property
    def external_data(self) -> dict[str, int]:
        """Bytes by key, of what must come from a .ptd. Other backends than XNNPACK may ask for more."""
        needed = [method.external_tensors for method in self.methods.values()]
        needed += [graph.named_weights for graph in self.graphs.values()]
        return {key: size for sizes in needed for key, size in sizes.items() if key not in self.named_data}

    @property
    def window(self) -> int | None:
        """The window that its metadata states."""
        return _stated_window(self.metadata)

    def numbers(self, name: str) -> list[int]:
        """Return the whole numbers that a metadata method gives. A switch is 0 or 1."""
        return [int(value) for value in self.metadata.get(name, []) if isinstance(value, int)]

    def number(self, name: str) -> int | None:
        return next(iter(self.numbers(name)), None)

    def graphs_of(self, method: Method) -> Iterator[XnnpackGraph]:
        return (self.graphs[partition.blob] for partition in method.partitions if partition.blob in self.graphs)


def read_program(path: Path) -> Program:
    """Parse a file. The last large ones are kept while they stay the same, since a comparison launches two often."""
    with suppress(OSError):  # Opening it says what is wrong.
        if (status := path.stat()).st_size >= MIN_REMEMBERED_BYTES:
            return _remembered(path.absolute(), file_stamp(status))
    return _read(path)


@lru_cache(maxsize=2)
def _remembered(path: Path, _stamp: str) -> Program:
    return _read(path)


def _read(path: Path) -> Program:
    with open_file(path) as source:
        return parse_program(source)


def parse_program(source: ByteSource) -> Program:
    tables_end, segment_base = read_header(source)
    try:
        root = Buffer(source, 0, tables_end).root(0)
        return _program(root, Storage(source, root, segment_base), tables_end)
    except MalformedError as error:
        raise invalid(source.name, f"is cut short or damaged: {error}", PTE) from None


def root_table(source: ByteSource) -> FlatTable:
    """Return the root of a file that ``parse_program`` has taken."""
    tables_end, _ = read_header(source)
    return Buffer(source, 0, tables_end).root(0)


def _program(root: FlatTable, storage: Storage, tables_end: int) -> Program:
    plans = {plan.string(0): plan for plan in root.tables(1)}
    if not plans or len(plans) < root.length(1):
        raise MalformedError("two methods have one name" if plans else "it has no methods")
    metadata = {name: read_constants(plan, storage) for name, plan in plans.items() if is_constant(plan)}
    window = _stated_window(metadata)
    methods = {name: read_method(plan, storage, window) for name, plan in plans.items() if name not in metadata}
    account = storage.account(tables_end)
    blobs = {part.blob for method in methods.values() for part in method.partitions if part.backend == XNNPACK}
    return Program(
        methods=methods,
        metadata=metadata,
        size=storage.source.size,
        account=account,
        named_data=storage.named,
        graphs=read_graphs(storage.source, blobs),
        qnn_contexts=read_contexts(storage.source, methods.values()),
        has_old_layout=storage.has_old_layout,
        has_inline_constants=len(storage.inline_constants) > 1,
        holds_only_empty_constants=storage.holds_only_empty_constants,
    )


def _stated_window(metadata: Mapping[str, list[Constant]]) -> int | None:
    stated = next(filter(None, map(metadata.get, WINDOW_NAMES)), None)
    return stated[0] if stated and isinstance(stated[0], int) else None
