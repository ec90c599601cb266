"""A report of all that a store holds, made without Prefect."""

from execubench.analysis.rebuild import merged_grid, rebuild
from execubench.report.results import write_grid, write_results


def reported(store):
    write_grid(grid := merged_grid(store, []), store)
    return write_results(rebuild(grid, store, None), store) / "report.html"
