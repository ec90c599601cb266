"""Aims the contract's acceptance checks at any running server."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from execubench.engines.client import ServerClient, ServerError, lacking_of_contract
from execubench.engines.requests import Generate, Request
from execubench.errors import ExecubenchError
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange
from execubench.workloads.base import CallReader
from execubench.workloads.contract import Contract, contract_spec
from execubench.workloads.verdicts import Conversation, Tally


@dataclass(frozen=True)
class CheckResult:
    check: str
    result: str
    detail: str | None = None


@dataclass
class _Session:
    endpoint: ServerClient
    exchanges: list[Exchange] = field(default_factory=list)
    warmups: int = 0

    def ask(self, ask: Request, read_calls: CallReader | None = None) -> Exchange:
        assert isinstance(ask, Generate), "a server takes only text"
        self.exchanges.append(self.endpoint.generate(ask, Protocol().request_timeout_s, time.monotonic_ns))
        return self.exchanges[-1]


def check_server(client: ServerClient) -> Iterator[CheckResult]:
    """Run the contract's checks on a server.

    Each check ends as passed, failed or undecided. Without a model's id, the server's first is taken.
    """
    models = client.models()
    if not models:
        raise ExecubenchError("The server lists no model. Install one on it first.")
    client = replace(client, model=client.model or models[0].get("id"))
    try:
        lacking = lacking_of_contract(client)
    except ServerError as error:
        lacking = str(error)
    yield CheckResult("capabilities", "failed" if lacking else "passed", lacking)
    spec = contract_spec()
    for row, bucket in zip(spec.rows, spec.buckets, strict=True):
        session = _Session(client)
        try:
            Contract().converse(row, bucket, session)
        except ServerError as error:
            yield CheckResult(bucket.name, "failed", str(error))
            continue
        (verdict,) = Contract().grade([Conversation(row, session.exchanges)], None)
        score = verdict.scores["passed"]
        result = "undecided" if not isinstance(score, Tally) else "passed" if score.hits else "failed"
        yield CheckResult(bucket.name, result, verdict.detail)
