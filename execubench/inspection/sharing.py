"""What the methods of one file have in common."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from execubench.pte.memory import opaque_backends
from execubench.pte.method import Method
from execubench.pte.program import Program
from execubench.pte.storage import Extent


@dataclass(frozen=True)
class Sharing:
    """The bytes are those that the file stores once and more than one method uses."""

    constants_bytes: int
    delegate_blobs_bytes: int
    named_data_bytes: int | None
    """None where a backend's own format hides which named data it uses."""
    delegates: list[str]
    """Used by every method, as are the operators."""
    operators: list[str]


def find_sharing(program: Program) -> Sharing | None:
    if len(methods := list(program.methods.values())) < 2:
        return None
    hidden = program.named_data and opaque_backends(methods)
    return Sharing(
        constants_bytes=_shared_bytes(set(method.constants) for method in methods),
        delegate_blobs_bytes=_shared_bytes({part.blob for part in method.partitions} for method in methods),
        named_data_bytes=None if hidden else _shared_bytes(_named_data(program, method) for method in methods),
        delegates=sorted(set.intersection(*(set(method.delegates) for method in methods))),
        operators=sorted(set.intersection(*(set(method.operators) for method in methods))),
    )


def _named_data(program: Program, method: Method) -> set[Extent]:
    keys = {key for graph in program.graphs_of(method) for key in graph.named_weights}
    return {program.named_data[key] for key in keys if key in program.named_data}


def _shared_bytes(uses: Iterable[set[Extent]]) -> int:
    users = Counter(extent for used in uses for extent in used)
    return sum(extent.size for extent, count in users.items() if count > 1)
