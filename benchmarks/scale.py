"""Analysis of 10, 100 and 1,000 synthetic jobs, beside a bare `json.loads` loop over the same files."""

import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

from execubench.analysis.merging import merged_grid
from execubench.analysis.stages import grade_stage, parse_stage, validate_stage
from execubench.analysis.summarise import rebuild, summarise
from execubench.common.startup import collect_garbage_less_often
from execubench.report.results import HTML, write_grid, write_results
from execubench.store.base import Store
from execubench.store.opening import LocalStore
from execubench.store.raw import JOB, REQUESTS, SAMPLES, RawJob

from .synthetic import Campaign

SIZES = (10, 100, 1000)
MAX_RATIO = 1
MAX_GROWTH = 1.25
MAX_MIB = 2048
MAX_OPEN_S = 3
MAX_REPORT_S = 60
STAGES = ("json.loads", "parse", "validate", "summarise", "grade", "report")
COMPARED = ("parse", "validate", "summarise")


def main(sizes: tuple[int, ...] = SIZES) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(LocalStore(Path(folder)))
        found = {}
        for size in sizes:
            for number in range(len(campaign.store.job_ids()), size):
                campaign.add_job(number)
            shutil.rmtree(campaign.store.root / "tables", ignore_errors=True)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # So that each size has a peak of its own.
                found[size] = seconds = pool.submit(_analyse, campaign.store).result()
            ours = sum(seconds[stage] for stage in COMPARED)
            times = ", ".join(f"{stage} {seconds[stage]:.1f}" for stage in STAGES)
            print(f"  {size} jobs: {times} s; ratio {ours / seconds['json.loads']:.2f}; {seconds['mib']:.0f} MiB")
        opens_s = _opening_s(campaign.store.find_results("latest") / HTML)
        redone = _add_one(campaign, size)
    each = [sum(found[size][stage] for stage in STAGES[1:]) / size for size in sizes]
    print(f"  a job takes {each[-1] / each[-2]:.2f} times as long at {sizes[-1]} jobs as at {sizes[-2]}")
    print(f"  the report opens in {opens_s:.1f} s")
    linear = each[-1] / each[-2] <= MAX_GROWTH
    small = seconds["mib"] < MAX_MIB and seconds["report"] < MAX_REPORT_S
    return ours <= MAX_RATIO * seconds["json.loads"] and linear and small and opens_s < MAX_OPEN_S and redone == 1


def _analyse(store: Store) -> dict[str, float]:
    collect_garbage_less_often()  # As the command line does.
    seconds = dict.fromkeys(STAGES, 0.0)

    @contextmanager
    def timed(stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[stage] += time.perf_counter() - started

    write_grid(grid := merged_grid(store, []), store)
    for job in grid.jobs:
        raw = RawJob(store.raw(job.job_id))
        tables = store.tables(job.job_id)
        with timed("json.loads"):
            _bare_loop(raw.folder)
        with timed("parse"):
            parse_stage(raw, tables)
        with timed("validate"):
            validate_stage(raw, tables)
        with timed("grade"):
            grade_stage(raw, tables, None)
    with timed("summarise"):
        summary = summarise(grid, store, {}, store.tables)
    with timed("report"):
        write_results(summary, store)
    per_mib = 2**20 if sys.platform == "darwin" else 2**10
    return {**seconds, "mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / per_mib}


def _bare_loop(folder: Path) -> None:
    json.loads((folder / JOB).read_bytes())
    for name in (REQUESTS, SAMPLES):
        with (folder / name).open(encoding="utf-8") as file:
            for line in file:
                json.loads(line)


def _add_one(campaign: Campaign, number: int) -> int:
    store = campaign.store
    before = time.time()
    campaign.add_job(number)
    rebuild(merged_grid(store, []), store, None)
    redone = {file.parent for file in store.root.glob("tables/*/*") if file.stat().st_mtime >= before}
    print(f"  one more job: {len(redone)} parsed and graded; a new summary in {time.time() - before:.0f} s")
    return len(redone)


def _opening_s(report: Path) -> float:
    """Until its first number and its last section are drawn. It needs `make setup` and Chromium."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        page.goto(report.as_uri())
        page.locator(".number").first.wait_for()
        page.get_by_role("heading", name="Devices and models").wait_for()
        return time.perf_counter() - started


if __name__ == "__main__":
    raise SystemExit(not main(tuple(map(int, sys.argv[1:])) or SIZES))
