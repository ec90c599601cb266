"""One seeded fault in a paid plan, then recovery. ``main(N)`` tallies N of them."""

import random
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from execubench.analysis.stages import raw_problems
from execubench.common.hashing import sha256_file
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.schemas.summary import Summary
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import read_record
from tests.support import Cli, running_prefect
from tests.support.alterations import results_problems
from tests.support.scripted_farm import scripted_farm, write_plan

PLAN = {"devices": ["farm:pixel-10", "farm:s25-ultra"], "workloads": [{"name": "smoke", "rows": 4}]}
ROWS = 8
CEILING = 12
# Every request that the plan makes, with how often it is made at least. Those that can cost money count thrice.
REQUESTS = [
    *(("ScheduleRun", number) for number in (1, 2) * 3),
    *((name, number) for name in ("CreateUpload", "PUT", "GetUpload", "GetRun") for number in (1, 2, 3)),
    *((name, number) for name in ("ListJobs", "ListArtifacts", "GET") for number in (1, 2)),
    *((name, 1) for name in ("GetAccountSettings", "ListDevices", "ListUploads")),
]
KINDS = ("kill before", "kill after", "kill soon after", "drop request", "drop reply")
HARMS = ("duplicate runs", "minutes over the ceiling", "runs left going", "incomplete pulls accepted", "unfinished")


class Trial:
    def __init__(self, seed, cli, farm):
        self.random = random.Random(seed)
        self.cli = cli
        self.farm = farm
        self.process = None
        self.point = self.random.choice(REQUESTS)
        self.kind = self.random.choice(KINDS)
        self.struck = False
        self.delivered = set()
        self.store = LocalStore(cli.store)
        self.output = []
        farm.fault = self._fault
        farm.host.on_request = lambda task: time.sleep(0.06)
        farm.host.afterwards = lambda records: self.delivered.update(
            map(sha256_file, records.glob("raw/*/manifest.json"))
        )

    def run(self):
        plan = write_plan(self.cli, self.farm, **PLAN, max_device_minutes=CEILING)
        code = self._command("run", plan)
        reconciled = self.random.random() < 0.4
        going = self._going() if code >= 0 else 0
        if reconciled:
            self._command("devicefarm", "reconcile")
            going += self._going()
        if code:
            code = self._command("run", plan)
        if code == 3:  # What a stopped run used leaves no room for the worst case of the rest.
            over = self._over(CEILING)
            code = self._command("run", plan, "--max-device-minutes", str(2 * CEILING))
        else:
            over = self._over(CEILING)
        return Counter(
            dict(
                zip(
                    HARMS,
                    [self._duplicates(), over, going + self._going(), self._bad_pulls(), self._unfinished(code)],
                    strict=True,
                )
            )
        )

    def _command(self, *arguments):
        with self.cli.start(*arguments) as self.process:
            self.output += self.process.communicate(180)
        return self.process.returncode

    def _fault(self, operation, act):
        if self.struck or (operation, self.farm.calls.count(operation)) != self.point:
            return act()
        self.struck = True
        process = self.process
        if self.kind == "kill soon after":
            threading.Timer(self.random.uniform(0, 0.15), process.kill).start()
            return act()
        if self.kind in ("kill after", "drop reply"):
            act()
        if self.kind.startswith("kill"):
            process.kill()
        raise ConnectionError

    def _going(self):
        return sum(run.status != "COMPLETED" and not run.task.stop.is_set() for run in self.farm.runs)

    def _over(self, ceiling):
        """As if every run that the service was given and that was not stopped had used its whole timeout."""
        timeouts = [(run, run.request["executionConfiguration"]["jobTimeoutMinutes"] + 1) for run in self.farm.runs]
        worst = sum(run.minutes if run.task.stop.is_set() else minutes for run, minutes in timeouts)
        settled = sum(run.minutes for run in LedgerFile(self.store, True).read().runs.values())
        unrecorded = sum(run.minutes for run in self.farm.runs) - settled
        stopped = any(run.task.stop.is_set() for run in self.farm.runs)
        return max(0, settled - ceiling, 0 if stopped else worst - ceiling, round(unrecorded, 6))

    def _duplicates(self):
        names = Counter(run.request["name"] for run in self.farm.runs)
        return sum(count - 1 for count in (*names.values(), *self.farm.host.rows.values()))

    def _bad_pulls(self):
        jobs = [RawJob(self.store.raw(job_id)) for job_id in self.store.job_ids()]
        return sum(bool(raw_problems(raw)) or raw.manifest_sha256 not in self.delivered for raw in jobs)

    def _unfinished(self, code):
        if code:
            return 1
        results = self.store.find_results("latest")
        cells = read_record(results / "summary.json", Summary).cells
        return int(bool(results_problems(results)) or sum(cell.rows_finished for cell in cells) != ROWS)


def tally(seeds, api_url):
    total = Counter()
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, scripted_farm() as farm:
            cli = Cli(Path(folder), api_url)
            harms = (trial := Trial(seed, cli, farm)).run()
            if +harms:
                print(f"  seed {seed}, {trial.kind} {trial.point}: {dict(+harms)}")
                print(*trial.output, sep="")
            total.update(harms + Counter({"faults": trial.struck, trial.kind.split()[0]: trial.struck}))
    return total


def main(trials):
    import tests.conftest  # noqa: F401  Its variables keep everything on loopback.

    with tempfile.TemporaryDirectory() as home, running_prefect(Path(home)) as api:
        found = tally(range(trials), api.url)
    print(
        f"  {found['faults']} faults ({found['kill']} kills, {found['drop']} drops): "
        + ", ".join(f"{found[harm]:g} {harm}" for harm in HARMS)
    )
    sys.exit(any(found[harm] for harm in HARMS))
