"""Does a unit of work on a local device, and seals its folder."""

from prefect.client.schemas.objects import State
from prefect.states import Completed

from execubench.execution.measuring import measure
from execubench.plans.units import WorkUnit
from execubench.store.base import Store
from execubench.tasks.stage import stage


@stage("run_harness", "{unit.label}", measures=True)
def run_harness(unit: WorkUnit, folder: str, store: Store, wait: bool = True) -> str | None:
    """Return the folder that answers for the unit. Without ``wait``, return None if another process holds it."""
    return measure(unit, folder, store, wait)


@stage("run_harness", "{label}", remote=True)
def show_as_cached(label: str) -> State[None]:
    """Show work that the store already has. The store is the cache, whatever this Prefect has seen."""
    return Completed(name="Cached")


@stage("seal", "seal {folder}")
def seal(folder: str, store: Store) -> None:
    """See that a folder is sealed and shared. This has work to do only if the store was out of reach."""
    store.seal(store.folder(folder))
