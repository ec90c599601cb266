"""Minutes of work with no cooling in between: a conversation that fills its cache and starts again, or one method."""

import logging
import math
import time
from dataclasses import replace

from execubench.engines.requests import Execute, Generate, Request, Turn
from execubench.engines.tensors import request_of
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.schemas.job import JobSpec
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Exchange
from execubench.schemas.workload import Bucket, Pace, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload
from execubench.workloads.selection import Selection, new_bucket, workload_spec
from execubench.workloads.speed import cut_prompt, prose
from execubench.workloads.tensors.latency import timed_tasks
from execubench.workloads.tensors.rows import tensor_bucket

log = logging.getLogger(__name__)

NAME = "sustained"
MINUTES = 10
# Of what the user says in a turn, and of the reply. A small window has shorter turns, so that four fit.
TURN_TOKENS = 64
MIN_TURN_TOKENS = 4
LAST_FIFTH = 0.8
# A method's executions are recorded together, in requests of this share of the job, and of at most so long.
REQUEST_SHARE = 0.01
MAX_REQUEST_S = 2
PROGRESS_EVERY_S = 30


class Sustained(Workload):
    tensor_counterpart = NAME
    settings = frozenset({"minutes", "pause_s", "fps"})
    sizes = {"": (1, 1)}
    scores_answers = False
    uses_chat_template = False

    def check_size(self, entry: WorkloadEntry) -> None:
        if entry.rows not in (None, 1):
            raise ExecubenchError("sustained has one row, as long as its minutes. For more jobs, set replicates.")
        if 10 * (entry.pause_s or 0) > self.fixed_seconds(entry):
            raise ExecubenchError("A pause can be a tenth of the minutes at most. Shorten it, or add minutes.")
        if entry.fps and entry.fps * self.fixed_seconds(entry) < 10:
            raise ExecubenchError("At that frame rate, the minutes hold under ten frames. Raise one of the two.")

    def fixed_seconds(self, entry: WorkloadEntry) -> float:
        return 60 * (entry.minutes or MINUTES)

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        is_llm = subject.llm_tokenizer is not None
        if entry.fps and is_llm:
            log.warning("An LLM has no frames, so it runs without fps. `pause_s` paces a conversation.")
        if entry.pause_s and not is_llm:
            log.warning("A model that is no LLM has no turns, so it runs without pause_s. `fps` paces it.")
        own = {"pause_s": entry.pause_s or None} if is_llm else {"fps": entry.fps}
        pace = Pace(minutes=entry.minutes or MINUTES, **own)
        found = [_conversation(pace, subject)] if is_llm else _methods(pace, subject)
        return workload_spec(
            NAME, [Selection(each.bucket.model_copy(update={"pace": pace}), each.rows) for each in found], chat=False
        )

    def split(self, work: WorkloadSpec) -> list[WorkloadSpec]:
        pairs = zip(work.buckets, work.rows, strict=True)
        return [workload_spec(NAME, [Selection(bucket, [row])], chat=False) for bucket, row in pairs]

    def warmups(self, spec: JobSpec) -> list[Request]:
        (row,) = spec.workloads[0].rows
        if not spec.protocol.warmups:
            return []
        if spec.is_tensor:
            return [replace(request_of(row, 0), executions=spec.protocol.warmups)]
        return [Generate(row.data["prompt"], 2, ignore_eos=True)] if spec.model.is_off_cpu else []

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        pace = bucket.pace
        assert pace
        next_request = _Stretches(row, pace) if bucket.is_tensor else _Turns(row, bucket.max_tokens, pace)
        first = _answered(session.ask(next_request(0)))
        last = first
        reported_s = 0.0
        while (elapsed_s := (last.ended_ns - first.started_ns) / 1e9 + (pace.pause_s or 0)) < pace.seconds:
            if elapsed_s - reported_s > PROGRESS_EVERY_S:
                log.info("  sustained: %.1f of %g minutes", elapsed_s / 60, pace.minutes)
                reported_s = elapsed_s
            time.sleep(pace.pause_s or 0)
            last = _answered(session.ask(next_request(elapsed_s)))


class _Turns:
    def __init__(self, row: Row, max_tokens: int, pace: Pace) -> None:
        self._opening = Turn(row.data["prompt"], max_tokens)
        self._following = Turn(None, max_tokens, added=row.data["prompt"])
        self._count = row.data["turn_count"]
        self._turns_left = 0
        self._restart_s = LAST_FIFTH * pace.seconds

    def __call__(self, elapsed_s: float) -> Turn:
        # The last fifth starts with an empty cache, as the first did, so that both have the same work.
        if elapsed_s >= self._restart_s:
            self._turns_left, self._restart_s = 0, math.inf
        turn = self._following if self._turns_left else self._opening
        self._turns_left = (self._turns_left or self._count) - 1
        return turn


class _Stretches:
    def __init__(self, row: Row, pace: Pace) -> None:
        seconds = min(REQUEST_SHARE * pace.seconds, MAX_REQUEST_S)
        self._request = replace(request_of(row, 0), duration_s=seconds, fps=pace.fps)

    def __call__(self, elapsed_s: float) -> Execute:
        return self._request


def _answered(exchange: Exchange) -> Exchange:
    """A job with a hole in it would let the device cool, and still count as whole."""
    if exchange.status != "ok":
        raise ExecubenchError(f"A request failed, which ends a sustained job: {exchange.error}")
    return exchange


def _conversation(pace: Pace, subject: Subject) -> Selection:
    size = min(TURN_TOKENS, subject.window // 8)
    text, source = prose()
    prompt = cut_prompt(text, size, subject.tokenizer) if size >= MIN_TURN_TOKENS else None
    if prompt is None:
        raise NotApplicableError(f"No conversation fits the window of {subject.window} tokens. Export a larger one.")
    turn_count = 1 + (subject.window - 2 * size) // (len(subject.tokenizer.encode(prompt)) + size)
    bucket = new_bucket(pace.words, size, pace.model_dump(), source, kind="sustained")
    data = {"prompt": prompt, "turn_count": turn_count}
    return Selection(bucket, [Row(id="0", bucket=bucket.name, data=data, prompt_tokens=size)])


def _methods(pace: Pace, subject: Subject) -> list[Selection]:
    selections = []
    for name, task, tensors in (each for method in subject.methods for each in timed_tasks(method, subject)):
        data = ("inputs", task.source_data, task.origin)
        bucket = tensor_bucket(f"{name} {pace.words}", "sustained", pace.model_dump(), data, tensors)
        # A state goes on from one execution to the next, as in an app.
        row = Row(id="0", bucket=bucket.name, data=replace(task, has_state=False).as_row_data(1))
        selections.append(Selection(bucket, [row]))
    return selections
