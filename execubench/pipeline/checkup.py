"""Tries on one phone all that no phone has confirmed yet. Each check fails alone."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, Literal

from execubench import __version__
from execubench.analysis.metrics import ENERGIES
from execubench.analysis.sharing import common_fingerprint
from execubench.analysis.sustained import sustained_figures
from execubench.common.text import without_local_names
from execubench.devices.adb import energy
from execubench.devices.adb.device import AdbDevice
from execubench.devices.adb.sensors import WHY_MISSING
from execubench.devices.adb.undo import NOTES
from execubench.devices.base import DeviceError, Watched
from execubench.devices.procfs import MS_PER_TICK
from execubench.devices.registry import open_device, using
from execubench.engines.execuserve.app import find_installed
from execubench.errors import ExecubenchError, in_words
from execubench.harness.job import run_job
from execubench.harness.recorder import Sampler, heat_limits
from execubench.plans.assembly import PlanningSteps, assemble
from execubench.plans.jobs import PlannedJob
from execubench.plans.load import checked_plan, load_plan
from execubench.schemas.job import PerformanceMode
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import journal

log = logging.getLogger(__name__)

State = Literal["works", "fails", "absent", "not tried"]
"""What is absent is something that many phones lack."""

PILOT = "p1"
ENGINES = ("aar", "builtin")
SAMPLING_S = 5
# Of one core.
MAX_SAMPLING_SHARE = 0.25
SENSORS = {
    "memory": ("rss_kib", "hwm_kib", "swap_kib", "pss_kib"),
    "processor time": ("engine_run_ms", "engine_wait_ms", "busy_ms"),
    "clocks": ("clocks",),
    "thermal status": ("thermal_status",),
    "skin temperature": ("skin_c",),
    "chip temperature": ("soc_c",),
    "battery temperature": ("battery_c",),
}
PHONE_FACTS = ("android", "sdk", "soc_model", "page_size")
NO_ENGINE = "No engine works on this phone."


@dataclass(frozen=True)
class Finding:
    check: str
    state: State
    detail: str


@dataclass(frozen=True)
class Checkup:
    """It says which kind of phone it was, and nothing that tells one unit from another."""

    phone: Mapping[str, Any]
    seconds: float
    findings: list[Finding]
    execubench: str = __version__

    @property
    def faults(self) -> list[str]:
        return [each.check for each in self.findings if each.state == "fails"]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def checkup(device_name: str, aar: str | None) -> Checkup:
    started = time.monotonic()
    if not isinstance(phone := open_device(device_name), AdbDevice):
        raise ExecubenchError("A checkup is of a phone. For this machine, run `execubench doctor`.")
    with using(phone):
        record = phone.probe()
        phone.undo_leftovers()
    findings = []
    with tempfile.TemporaryDirectory(prefix="execubench-checkup-") as folder:
        for name, check in _Checks(phone, aar, LocalStore(Path(folder))).by_name().items():
            log.info("Trying %s", name)
            for each in _guarded(name, check):
                findings.append(Finding(each.check, each.state, without_local_names(phone.scrubbed(each.detail))))
    facts = {name: record.facts[name].value for name in PHONE_FACTS}
    return Checkup(
        {"model": record.model, "kind": record.kind, **facts}, round(time.monotonic() - started, 1), findings
    )


def _guarded(name: str, check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    try:
        yield from check()
    except Exception as error:
        log.debug("%s failed", name, exc_info=True)
        yield Finding(name, "fails", in_words(error))


@dataclass
class _Checks:
    phone: AdbDevice
    aar: str | None
    store: LocalStore
    rates: dict[str, float] = field(default_factory=dict)
    """Of decode, by each engine that works."""

    def by_name(self) -> dict[str, Callable[[], Iterator[Finding]]]:
        return {
            **{f"engine {name}": partial(self._engine, name) for name in ENGINES},
            "aar beside builtin": self._speeds,
            "engine execuserve": self._app,
            "GPU": self._gpu,
            "NPU": self._npu,
            "fingerprint": self._fingerprint,
            "sensors": self._sensors,
            "state": self._state,
            "sources of energy": self._energy_sources,
            "energy of a job": self._sustained,
            "fixed-performance mode": self._fixed_performance,
            "undoing": self._undoing,
        }

    def _job(self, track: str, engine: str, **settings: Any) -> RawJob:
        """Run one of the pilot's tracks on an engine."""
        pilot = load_plan(PILOT)
        own = next(each for each in pilot.tracks if each.name == f"checkup-{track}")
        own = own.model_copy(update={"devices": [self.phone.name], "engine": None, **settings})
        chosen = {"engine": engine, "aar": self.aar if engine == "aar" else None, "devices": own.devices}
        plan = checked_plan(pilot.model_copy(update={**chosen, "tracks": [own]}))
        grid, jobs = assemble(plan, self.store, True, None, PlanningSteps()).finish()
        if not jobs:
            raise ExecubenchError(grid.gaps[0].reason)
        job = jobs[0]
        assert isinstance(job, PlannedJob)
        folder = self.store.raw(job.entry.job_id)
        with using(self.phone):
            record = run_job(job.spec, folder, job.files, self.phone, job.target.engine)
        if record.failure:
            raise ExecubenchError(record.failure)
        return RawJob(folder)

    def _engine(self, name: str) -> Iterator[Finding]:
        raw = self._job(name, name)
        job = raw.job
        assert job.runtime
        assert job.load
        self.rates[name] = median(each.decode_tps or 0 for each in raw.requests if each.phase == "measure")
        about = f"ExecuTorch {job.runtime.executorch}, {job.runtime.threads} threads"
        yield Finding(f"engine {name}", "works", f"It passed its self-test and ran a job: {about}.")
        if len(self.rates) == 1:
            why = job.missing_sensors.get("cold_load_ms")
            yield Finding("cold load", "absent" if why else "works", why or "The file left the page cache.")

    def _speeds(self) -> Iterator[Finding]:
        if self.rates.keys() != {*ENGINES}:
            yield Finding("aar beside builtin", "not tried", "It needs both engines.")
            return
        aar, builtin = (self.rates[name] for name in ENGINES)
        said = (
            f"A tiny LLM decodes {aar:,.0f} tokens/s on aar and {builtin:,.0f} on builtin: {aar / builtin:.2f} times."
        )
        yield Finding("aar beside builtin", "works", said)

    def _app(self) -> Iterator[Finding]:
        if not (build := find_installed(self.phone)):
            yield Finding("engine execuserve", "not tried", "The app is not installed.")
        elif not build.release:
            yield Finding("engine execuserve", "not tried", f"{build.version} is an unknown build.")
        else:
            self._job("aar", "execuserve")
            yield Finding("engine execuserve", "works", f"{build.version} ran a job.")

    def _gpu(self) -> Iterator[Finding]:
        if "aar" not in self.rates:
            yield Finding("GPU", "not tried", "It needs the engine aar.")
            return
        load = self._job("gpu", "aar").job.load
        assert load
        assert load.gpu
        software = ", a software renderer," * load.gpu.is_software
        yield Finding("GPU", "works", f"{load.gpu.name}{software} gave PyTorch's outputs on Vulkan.")

    def _npu(self) -> Iterator[Finding]:
        makers = " and ".join(self.phone.record.npu_libraries or ()) or "no maker"
        yield Finding("NPU", "not tried", f"It needs a model for this chip. The phone has libraries of {makers}.")

    def _fingerprint(self) -> Iterator[Finding]:
        if not (engine := next(iter(self.rates), None)):
            yield Finding("fingerprint", "not tried", NO_ENGINE)
            return
        found = common_fingerprint([self._job("aar", engine, workloads=[WorkloadEntry(name="fingerprint")])])
        yield Finding(
            "fingerprint", "works" if found else "fails", f"{found[:16]}, on {engine}" if found else "It varies."
        )

    def _sensors(self) -> Iterator[Finding]:
        """Sample an idle process as a job would."""
        protocol = Protocol()
        with (
            using(self.phone),
            self.phone.stream(f"exec sleep {60 * SAMPLING_S}") as idle,
            self.phone.sensors(Watched(lambda: idle.pid)) as sensors,
            journal(self.store.root / "samples.jsonl") as samples,
        ):
            sampler = Sampler(sensors, samples, protocol, time.monotonic_ns)
            read = sampler.take("cooldown", with_pss=True).model_dump(exclude_none=True)
            first = sampler.take_quickly("cooldown")
            with sampler.ticking():
                time.sleep(SAMPLING_S)
            last = sampler.take_quickly("cooldown")
        for name, fields in SENSORS.items():
            lacking = [
                f"No {each}: {sensors.missing.get(each, WHY_MISSING[each])}." for each in fields if each not in read
            ]
            values = (
                f"{len(read.get('clocks', ()))} domains" if name == "clocks" else f"{fields[0]} {read.get(fields[0])}"
            )
            yield Finding(name, "fails" if lacking else "works", lacking[0] if lacking else values)
        if warm := [name for name, limit in heat_limits(read, protocol).items() if read[name] >= limit]:
            yield Finding("idle state", "absent", f"It is over the limit on {' and '.join(warm)}, so a job will wait.")
        elif heat_limits(read, protocol):
            yield Finding("idle state", "works", "It is under the cool-down's limits.")
        before, after = (sum(map(int, (each.raw or {}).get("own_ticks", "").split())) for each in (first, last))
        if not after:
            yield Finding("cost of sampling", "fails", "The phone hides the processor time of adbd and its shells.")
            return
        share = (after - before) * MS_PER_TICK * 1e6 / (last.t_ns - first.t_ns)
        yield Finding(
            "cost of sampling", "works" if share < MAX_SAMPLING_SHARE else "fails", f"{share:.1%} of one core"
        )

    def _state(self) -> Iterator[Finding]:
        found = self.phone.conditions(None)
        how = "a command for each reading" if found.sampled_by_commands else "shells that stay open"
        said = f"screen {found.screen}, power {found.power}, CPUs {found.allowed_cpus}, {how}"
        yield Finding("state", "works" if found.screen and found.power and found.allowed_cpus else "fails", said)

    def _energy_sources(self) -> Iterator[Finding]:
        def finding(name: str, works: object, if_so: str, if_not: str) -> Finding:
            return Finding(name, "works" if works else "absent", if_so if works else if_not)

        with using(self.phone):
            yield finding("power rails", energy.lists_rails(self.phone), "It lists some.", "Few but Pixels have any.")
            sources = list(energy.current_sources(self.phone))
            for name in energy.CURRENT_SOURCES:
                yield finding(f"current from {name}", name in sources, "It gives a value.", "It gives none.")
            battery = energy.read_battery(self.phone)
            yield finding("charge counter", battery["charge_uah"], f"{battery['charge_uah']} uAh", "It gives none.")
            if not battery["is_powered"]:
                yield Finding("pausing the charger", "not tried", "No charger is plugged in.")
                return
            with energy.charging_suspended(self.phone) as is_paused:
                no = "It goes on charging, or is under half full. For energy, use adb over Wi-Fi."
                yield finding("pausing the charger", is_paused, "It runs on its battery when asked.", no)

    def _sustained(self) -> Iterator[Finding]:
        if not (engine := next(iter(self.rates), None)):
            yield Finding("energy of a job", "not tried", NO_ENGINE)
            return
        raw = self._job("sustained", engine)
        figures = sustained_figures(raw)
        power, each = figures["power_mw"], figures[ENERGIES[0]]
        if isinstance(power, str) or isinstance(each, str):
            yield Finding("energy of a job", "fails" if raw.job.meter else "absent", f"It is unknown, since {power}.")
        else:
            said = f"{power.value:,.0f} mW and {each.value:.3g} mJ a token, from {power.source}"
            yield Finding("energy of a job", "works", said)

    def _fixed_performance(self) -> Iterator[Finding]:
        name = "fixed-performance mode"
        seen: list[PerformanceMode] = []
        try:
            with using(self.phone), self.phone.fixed_performance(seen.append):
                pass
        except DeviceError as error:
            yield Finding(name, "absent", str(error))
            return
        mode = seen[-1]
        if mode.during == mode.before:
            yield Finding(name, "absent", "The phone accepts it, and no clock's limit changes.")
        elif mode.after in (None, mode.during):
            yield Finding(name, "fails", "The clocks' limits stayed changed. Restart the phone.")
        else:
            yield Finding(name, "works", "The clocks' limits changed, and changed back.")

    def _undoing(self) -> Iterator[Finding]:
        with using(self.phone):
            left = self.phone.run(f"cat {NOTES}/*").stdout.strip()
            is_undone = self.phone.undoes_when_cut_off()
        said = f"These were refused: {left}" if left else "Every change of this checkup was undone."
        yield Finding("undoing", "fails" if left else "works", said)
        said = "The phone undid a change by itself." if is_undone else "A change stays until the next job."
        yield Finding("undoing when cut off", "works" if is_undone else "fails", said)
