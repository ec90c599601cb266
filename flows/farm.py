"""Probing a pool, pulling a run and reconciling the ledger, for both the deployments and the command line."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from execubench.devicefarm.aws.site import Site, checked_arn
from execubench.devicefarm.budget.cost import History
from execubench.devicefarm.budget.ledger import release_unwatched
from execubench.devicefarm.budget.reservation import priced
from execubench.devicefarm.pull.fetch import RunByArn
from execubench.devicefarm.runs.campaign import Campaign
from execubench.devicefarm.runs.dispatch import CARRIER
from execubench.devicefarm.runs.probe import Probed, require_ceiling_for_a_probe
from execubench.devicefarm.runs.reconcile import give_up_runs
from execubench.devicefarm.runs.steps import farm_session
from execubench.devices.registry import between_measurements
from execubench.errors import ExecubenchError
from execubench.flows.paid import carry_out, collect_orphans, paid_result, reserved
from execubench.plans.units import PlannedProbe
from execubench.schemas.farm import PaidRun, PullReport
from execubench.schemas.plan import FarmSettings
from execubench.store.base import Store
from execubench.tasks.farm import list_pool, pull_artifacts
from execubench.tasks.inventory import record_device
from execubench.tasks.stage import retried_after


def probe_pool(site: Site, pool_arn: str, store: Store, ceiling: float | None, carrier: Path | None = None) -> Probed:
    """Probe every phone of a pool. Each gets a run of its own, so a pool that grows can't pass the ceiling."""
    pool_arn = checked_arn(pool_arn, "devicepool")
    site.require_project()
    require_ceiling_for_a_probe(ceiling)
    pool = list_pool(site, pool_arn, store)
    probes = {phone: PlannedProbe.of_farm_phone(phone, site.rehearsal) for phone in pool.arns}
    works = [priced(probe, phone, History(store)) for phone, probe in probes.items()]
    device_arns = {phone.spelling: arn for phone, arn in pool.arns.items()}
    campaign = Campaign(site, store, works, FarmSettings(), ceiling, carrier or CARRIER, device_arns)
    with reserved(campaign) as reservation:
        pulled = carry_out(reservation.runs, store)
    records = []
    missing = {}
    for phone, probe in probes.items():
        try:
            records.append(record_device(paid_result(probe, pulled).require_folder(), store))
        except ExecubenchError as error:
            missing[phone.name] = str(error)
    return Probed(pool.catalogue, records, missing, pulled.used_minutes)


def pull_by_hand(site: Site, run_arn: str, store: Store) -> PullReport:
    """Pull any finished run, whether the store's ledger knows it or not."""
    run = RunByArn(site, checked_arn(run_arn, "run"), store)
    with between_measurements():
        return cast(PullReport, retried_after(pull_artifacts, site.patience.retry_delays)(run))


def reconcile_ledger(
    site: Site, store: Store, leave_running: bool = False, give_up: Sequence[str] = ()
) -> list[PaidRun]:
    """Stop, settle and pull every run that no live process looks after. Return the runs that it touched."""
    with farm_session(site, store) as session:
        ledger_file = session.steps.ledger_file
        give_up_runs(session.steps, give_up)
        ledger_file.update(release_unwatched)
        collected = collect_orphans(session, list(ledger_file.read().runs), stop=not leave_running)
        return collected + [ledger_file.read().runs[name] for name in give_up]
