"""An engine that says what a script tells it to, for driving workloads through the real harness."""

import subprocess
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from execubench.common.hashing import sha256_file
from execubench.devices.base import Watched
from execubench.devices.host import Host
from execubench.engines.requests import RunningEngine, opening
from execubench.harness.job import run_job
from execubench.models.chat_template import ChatTemplate
from execubench.models.files import ModelFiles
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.job import JobSpec, Load, ModelIdentity, RuntimeIdentity
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange, ScoredToken
from execubench.store.raw import RawJob
from execubench.workloads.base import Subject
from execubench.workloads.registry import checked_entry, find_workload
from execubench.workloads.verdicts import Conversation, Tally
from tests.support import ROOT

TINY = ROOT / "tests/fixtures" / "tiny_llm"
NO_TOOLS = ChatTemplate((TINY / "chat_template.jinja").read_text())
WITH_TOOLS = ChatTemplate("{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + NO_TOOLS.source)
RUNTIME = RuntimeIdentity(
    executorch="none",
    torch="none",
    engine="scripted",
    engine_sha256="0" * 64,
    threads=1,
    timing_source="native_monotonic",
    cache_mode="conversation",
)


@dataclass
class ScriptedEngine:
    """``script`` maps a request to the reply, or to None for a request that overflows."""

    script: object
    template: ChatTemplate
    log_probability: float = -1.0
    """Of every token that it scores."""

    def cold_load_ms(self, device, files, spec, log):
        return 2.0

    def prepare(self, device, log):
        pass

    @contextmanager
    def start(self, device, files, spec, log):
        load = Load(load_ms=0, baseline_rss_kib=None)
        # The sampler needs a process to watch. Reading the memory of this large one would take 10 ms a request.
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as small:
            yield RunningEngine(self, Watched(lambda: small.pid), spec.runtime, load, lambda: None, scorer=self.score)

    def score(self, ask, timeout_s, clock):
        scored = [ScoredToken(token=token, log_probability=self.log_probability) for token in ask.tokens]
        return Exchange(**opening(ask, clock()), ended_ns=clock(), status="ok", scored=scored)

    def generate(self, ask, timeout_s, clock):
        now = clock()
        reply = self.script(ask)
        asked = {"max_tokens": ask.max_tokens, "reuse_cache": ask.reuse_cache, "notes": ask.notes}
        is_raw = isinstance(ask.prompt, str)
        known = {**asked, "messages": None if is_raw else ask.prompt, "started_ns": now, "ended_ns": now}
        if reply is None:
            return Exchange(**known, status="overflow", error="scripted overflow")
        counts = {"prompt_tokens": 1, "cached_tokens": 0, "sampled_tokens": 1}
        prompt = ask.prompt if is_raw else self.template.render(ask.prompt, ask.tools)
        return Exchange(**known, **counts, status="ok", prompt=prompt, reply=reply, finish_reason="stop")


def in_order(*replies):
    remaining = iter(replies)
    return lambda ask: next(remaining)


def planned(name, template=WITH_TOOLS, window=10**6, data_dir=None, **settings):
    entry = checked_entry(WorkloadEntry(name=name, **settings))
    subject = Subject(Tokenizer(TINY / "tokenizer.json"), template, window, data_dir=data_dir)
    return find_workload(entry.name).plan(entry, subject)


def scripted_job(workload, script, folder, template=WITH_TOOLS, name="scripted"):
    files = ModelFiles(name, TINY / "tiny.pte", TINY / "tokenizer.json", template)
    model = ModelIdentity(
        name=files.name,
        origin="a script",
        sha256=sha256_file(files.pte),
        bytes=files.pte.stat().st_size,
        tokenizer_sha256=sha256_file(files.tokenizer),
        chat_template_sha256=template.sha256,
        window=10**6,
        backends=[],
    )
    protocol = Protocol(warmups=0, cooldown="never", sample_period_ms=None)
    spec = JobSpec(
        model=model, device_id=Host().probe().id, runtime=RUNTIME, protocol=protocol, workloads=[workload], replicate=1
    )
    record = run_job(spec, folder, files, Host(), ScriptedEngine(script, template))
    assert record.state == "complete", record.failure
    return RawJob(folder)


def run_scripted(workload, script, tmp_path, template=WITH_TOOLS):
    """Run the job, then read its conversations back from the raw folder."""
    raw = scripted_job(workload, script, Path(tempfile.mkdtemp(dir=tmp_path)) / "job", template)
    exchanges = defaultdict(list)
    for request in raw.requests:
        exchanges[request.bucket, request.row].append(request)
    return [Conversation(row, exchanges[row.bucket, row.id]) for row in raw.job.spec.workloads[0].rows]


def graded(name, conversations):
    """Each conversation's scores as shares, or as the reason why there is none."""
    workload = find_workload(name)
    verdicts = workload.grade(conversations, None)
    assert all(next(iter(each.scores)) == "accuracy" and set(each.scores) <= set(workload.scores) for each in verdicts)
    return [
        {
            name: score.hits / score.of if isinstance(score, Tally) else score.reason
            for name, score in each.scores.items()
        }
        for each in verdicts
    ]
