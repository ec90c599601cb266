"""The rehearsal's service with a quick scripted test host, and with the faults that the real one has."""

import json
import re
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from execubench.devicefarm.aws.site import Site
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.devicefarm.rehearsal.server import FarmHandler, serving
from execubench.devicefarm.rehearsal.service import FarmService
from execubench.devicefarm.runs.campaign import Campaign
from execubench.devicefarm.target import farm_targets
from execubench.devices.phones import farm_phones
from execubench.harness.assignments import RunInstructions
from execubench.harness.job import OutOfTime
from execubench.harness.remote import OURS, RemoteRun
from execubench.models.resolve import resolve_model
from execubench.plans.grid import GridBuilder
from execubench.plans.load import checked_plan
from execubench.plans.rows import choose_rows
from execubench.schemas.plan import Plan
from execubench.store.raw import RawJob
from tests.stand_in.phone import APKS
from tests.support import TINY
from tests.support.prefect_here import in_flow
from tests.support.scripted_engine import NO_TOOLS, ScriptedEngine

PLAN = {
    "models": [str(TINY)],
    "workloads": [{"name": "smoke", "rows": 6}],
    "devices": ["farm:pixel-10"],
    "apk": str(APKS / "released.apk"),
    "protocol": {"warmups": 0, "cooldown": "never", "sample_period_ms": None},
    "max_device_minutes": 100,
}


class ScriptedHost:
    """It runs the real harness on the uploaded order, in this process, with an engine that answers at once."""

    def __init__(self):
        self.rows = Counter()
        """How often each row was finished."""
        self.on_request = lambda task: None
        self.afterwards = lambda records: None
        """May spoil the records, and give the job's result."""
        self.reply = lambda run, ask: "Paris"
        self.log_probability = lambda run: -1.0
        """These two take the run's name, which has its phone's."""

    def __call__(self, task):
        with zipfile.ZipFile(task.package) as package:
            order = RunInstructions.model_validate_json(package.read(re.search(r"orders/\S+", task.spec)[0]))

        def script(ask):
            self.on_request(task)
            if task.stop.is_set():
                raise OutOfTime("Device Farm stopped the job.")
            return self.reply(order.origin.run, ask)

        engine = ScriptedEngine(script, NO_TOOLS, self.log_probability(order.origin.run))

        def scripted(setup):
            """The package is not unpacked, so the tokenizer is the one that it was made from."""
            files = replace(setup.files, tokenizer=setup.files.tokenizer and TINY.with_name("tokenizer.json"))
            return setup.model_copy(update={"engine": engine, "files": files})

        assignments = [e.model_copy(update={"setups": list(map(scripted, e.setups))}) for e in order.assignments]
        remote_run = RemoteRun(
            order.model_copy(update={"assignments": assignments, "device": "host"}), task.log_dir / OURS
        )
        remote_run.records.mkdir()
        result = "PASSED"
        try:
            remote_run.work()
        except OutOfTime:
            result = "STOPPED"
        remote_run.deliver("It was not reached.")
        for job in (RawJob(folder).job for folder in remote_run.records.glob("raw/*")):
            finished = job.spec.workloads[0].rows[: job.rows_finished]
            self.rows.update((job.spec.part.of, job.spec.replicate, row.id) for row in finished)
        return self.afterwards(remote_run.records) or result


class FaultyService(FarmService):
    """``fault(operation, act)`` stands between a request and its effect. A ConnectionError hangs up."""

    def __init__(self, folder):
        self.host = ScriptedHost()
        self.calls = []
        self.fault = lambda operation, act: act()
        super().__init__(folder, farm_phones("farm:all"), self.host)

    @property
    def site(self):
        return Site(self.project_arn, self.url)

    @property
    def runs(self):
        return list(self.lane.runs.values())

    def answer(self, operation, request):
        return self.through(operation, lambda: FarmService.answer(self, operation, request))

    def through(self, operation, act):
        self.calls.append(operation)
        return self.fault(operation, act)

    def on(self, name, fault, times=1):
        """``fault(act)`` takes the place of the next few requests of one kind."""
        left = [times]
        before = self.fault

        def sometimes(operation, act):
            if operation != name or left[0] <= 0:
                return before(operation, act)
            left[0] -= 1
            return fault(act)

        self.fault = sometimes

    def hold(self):
        """Jobs stand still from their third request on, until they are stopped or ``release`` is called."""
        self._held = True
        asked = Counter()

        def wait(task):
            asked[task.folder] += 1
            while asked[task.folder] > 2 and self._held and not task.stop.is_set():
                self.holding = True
                time.sleep(0.01)

        self.holding = False
        self.host.on_request = wait

    def release(self):
        self._held = False


class FaultyHandler(FarmHandler):
    def do_PUT(self):  # noqa: N802
        self.server.service.through("PUT", super().do_PUT)

    def do_GET(self):  # noqa: N802
        self.server.service.through("GET", super().do_GET)


@contextmanager
def scripted_farm():
    with tempfile.TemporaryDirectory() as folder, serving(service := FaultyService(Path(folder)), FaultyHandler):
        yield service


def fail(error):
    def fault(_act):
        raise error

    return fault


def lose_the_reply(act):
    act()
    raise ConnectionError


def write_plan(cli, service, **changes):
    cli.env |= service.site.as_environment()
    (cli.folder / "farm.yaml").write_text(json.dumps(PLAN | changes))
    return "farm.yaml"


def campaign_for(site, store, fresh=False, **changes):
    plan = checked_plan(Plan.model_validate(PLAN | changes))
    builder = GridBuilder(
        plan, store, fresh, [each for name in plan.devices for each in farm_targets(name, plan, site)]
    )
    model = resolve_model(plan.models[0], None)
    for entry in plan.workloads:
        builder.add_work(model, entry, choose_rows(entry, model, 0, None))
    return Campaign(site, store, [], plan.farm, plan.max_device_minutes).of(builder.paid_jobs)


def carry_out(campaign):
    """Take a campaign through the flows' tasks, and return why each folder that was not delivered was not.

    This and the next three need the `prefect_here` fixture.
    """
    from execubench.flows import paid

    def chain():
        with paid.reserved(campaign) as reservation:
            return paid.carry_out(reservation.runs, campaign.store)

    return [str(error) for error in in_flow(chain).errors().values()]


def reconcile(site, store, **options):
    from execubench.flows.paid import reconcile_ledger

    return in_flow(lambda: reconcile_ledger(site, store, **options))


def pull_by_hand(site, arn, store):
    from execubench.flows import paid

    return in_flow(lambda: paid.pull_by_hand(site, arn, store))


def probe_pool(service, store, ceiling):
    from execubench.flows import paid

    return in_flow(lambda: paid.probe_pool(service.site, service.pool_arn, store, ceiling))


def ledger_of(store):
    return list(LedgerFile(store, rehearsal=True).read().runs.values())
