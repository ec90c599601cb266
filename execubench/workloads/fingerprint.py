"""A hash of what a model computes on a device, bit for bit. Devices with equal hashes may share quality scores."""

from collections.abc import Sequence

from execubench.common.hashing import sha256_json
from execubench.engines.requests import Generate, Score
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Exchange
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload
from execubench.workloads.selection import new_bucket
from execubench.workloads.speed import prose, prose_tokens

NAME = "fingerprint"
SHORT_TOKENS = 12
# Past a prefill chunk of 512, and past the first block of 512 keys in ExecuTorch's attention kernel.
LONG_TOKENS = 528
STEPS = 6
TOP = 64
PROMPT = "Light that passes through a prism"
REPLY_TOKENS = 12
REQUESTS = 4


class Fingerprint(Workload):
    modality = "tokens"
    scores_answers = False
    uses_chat_template = False
    settings = frozenset()
    sizes = {"": (1, REQUESTS)}

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        _, source = prose()
        length = min(LONG_TOKENS + STEPS, subject.window)
        tokens = prose_tokens(length, subject.tokenizer)
        method = [SHORT_TOKENS, length, STEPS, TOP, PROMPT]
        bucket = new_bucket("all", REPLY_TOKENS, method, source, "fingerprint")
        # One row, so that it is never cut between two paid runs.
        row = Row(id="0", bucket=bucket.name, data={"tokens": tokens}, prompt_tokens=length // REQUESTS)
        buckets = [bucket.model_copy(update={"modality": self.modality})]
        return WorkloadSpec(name=NAME, uses_chat_template=False, buckets=buckets, rows=[row])

    def outline(self, entry: WorkloadEntry, window: int) -> list[tuple[int, int]]:
        return [(min(LONG_TOKENS, window) // REQUESTS, REPLY_TOKENS)] * REQUESTS

    def generations(self, row: Row) -> int:
        return REQUESTS

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        """Score a short and a long prompt, generate, and score the short one again."""
        tokens = row.data["tokens"]
        short = Score(tokens[:SHORT_TOKENS], tokens[SHORT_TOKENS:][:STEPS], TOP)
        session.ask(short)
        session.ask(Score(tokens[:-STEPS], tokens[-STEPS:], TOP))
        session.ask(Generate(PROMPT, bucket.max_tokens, ignore_eos=True))
        session.ask(short)


def fingerprint_of(exchanges: Sequence[Exchange]) -> str | None:
    """Hash one job's requests. None if one failed, or if the device did not give the same numbers twice."""
    if len(exchanges) != REQUESTS or any(each.status != "ok" for each in exchanges):
        return None
    if exchanges[0].scored != exchanges[-1].scored:
        return None
    return sha256_json([each.model_dump(include={"scored", "reply"}) for each in exchanges])
