"""What the store's jobs on real phones say about the cost of further ones."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from statistics import fmean

from execubench.common.text import slug
from execubench.devicefarm.budget.cost import Rates, assumed_rates
from execubench.devices.farm import FarmPhone
from execubench.errors import EvidenceError
from execubench.schemas.job import JobRecord, ModelIdentity
from execubench.schemas.request import RequestRecord
from execubench.store.base import Store
from execubench.store.raw import RawJob
from execubench.store.seal import is_sealed

# Fewer replies than this say too little of their length.
MIN_REPLIES = 20
MAX_JOBS_READ = 12


class History:
    """Reads each model's jobs once. Those of a phone on a desk count as those of its model in Device Farm."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs_of = cache(self._read_jobs)
        self._measured = cache(self._measure)

    def rates(self, model: ModelIdentity, phone: FarmPhone) -> Rates:
        """Return the rates that this file has had on this phone, or else the assumed ones."""
        return self._measured(model.name, model.sha256, phone) or assumed_rates(model, phone)

    def generation_seconds(self, model_name: str, phone: FarmPhone) -> dict[str, float]:
        """Return the seconds that a generation has taken, by workload. Loading and cooling are in them."""
        seconds = defaultdict[str, float](float)
        generations = Counter[str]()
        for raw in self._jobs(model_name, phone):
            job = raw.job
            if job.ended and job.spec.model.name.casefold() == model_name.casefold():
                workload = job.spec.workloads[0].name
                seconds[workload] += (job.ended - job.started).total_seconds()
                generations[workload] += len(_measured_requests(raw))
        return {name: seconds[name] / count for name, count in generations.items() if count}

    def _measure(self, name: str, sha256: str, phone: FarmPhone) -> Rates | None:
        jobs = [raw for raw in self._jobs(name, phone) if raw.job.spec.model.sha256 == sha256]
        requests = [each for raw in jobs[-MAX_JOBS_READ:] for each in _measured_requests(raw) if each.status == "ok"]
        prefills = [((each.prompt_tokens or 0) - (each.cached_tokens or 0), each.prefill_tps) for each in requests]
        prefill = _overall_rate(prefills)
        decode = _overall_rate([(each.decode_steps or 0, each.decode_tps) for each in requests])
        lengths = defaultdict(list)
        for request in requests:
            lengths[request.workload, request.bucket].append(request.sampled_tokens or 0)
        replies = {cell: fmean(found) for cell, found in lengths.items() if len(found) >= MIN_REPLIES}
        return Rates(prefill, decode, replies) if prefill and decode else None

    def _jobs(self, model_name: str, phone: FarmPhone) -> list[RawJob]:
        return [raw for raw in self._jobs_of(model_name) if _ran_on(raw.job, phone)]

    def _read_jobs(self, model_name: str) -> list[RawJob]:
        jobs = []
        for folder in filter(is_sealed, self._store.folders("raw", f"{slug(model_name)}-")):
            with suppress(EvidenceError):
                raw = RawJob(folder)
                if raw.job.device and raw.job.device.kind == "phone" and raw.job.rows_finished:
                    jobs.append(raw)
        return jobs


def _ran_on(job: JobRecord, phone: FarmPhone) -> bool:
    name = job.device.facts.get("name") if job.device else None
    return job.spec.device_id == phone.device_id(rehearsal=False) or (name is not None and name.value == phone.name)


def _measured_requests(raw: RawJob) -> list[RequestRecord]:
    """Return a job's requests but its warm-ups. They are read anew, since a campaign's would not fit in memory."""
    try:
        return [each for each in RawJob(raw.folder).requests if each.phase == "measure"]
    except EvidenceError:
        return []


def _overall_rate(counts_and_rates: Sequence[tuple[int, float | None]]) -> float | None:
    timed = [(count, count / rate) for count, rate in counts_and_rates if rate and count]
    return sum(count for count, _ in timed) / sum(seconds for _, seconds in timed) if timed else None
