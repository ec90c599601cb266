"""What is written down about paid runs: the ledger, what a run delivered, and what a pull found."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from execubench.schemas.base import Count, Duration, Model, Positive, Record, Sha256, Text
from execubench.schemas.inventory import ModelPin
from execubench.schemas.job import JobId

Folder = Annotated[str, Field(pattern=r"^(raw|comparisons|probes)/[A-Za-z0-9][A-Za-z0-9._-]{0,199}$")]
LEDGER = "ledger/devicefarm.json"
REHEARSAL_LEDGER = "ledger/rehearsal.json"
RunState = Literal["reserved", "sending", "scheduled", "settled", "pulled", "void"]


class Shard(Model):
    """Work that a run will do, and that no other run may."""

    folder: Folder
    work: Sha256
    replicate: Positive
    rows: list[tuple[Count, Count]]
    """Ranges of positions in the whole, each without its end."""


class PaidRun(Model):
    """One run on one device. It is written before anything is sent, and after each step."""

    name: JobId
    state: RunState
    """`sending` means that it may exist; `void` that it does not."""
    project_arn: Text
    device: Text
    campaign: Text | None = None
    claims: list[Shard]
    timeout_minutes: Positive
    reserved_minutes: Duration
    used_minutes: Duration | None = None
    owner: Text | None = None
    sent: AwareDatetime | None = None
    start_by: AwareDatetime | None = None
    """When the address of its model expires. If it has no phone by then, it is stopped."""
    started: AwareDatetime | None = None
    """When it was first seen to have its phone."""
    arn: Text | None = None
    uploads: list[Text] = Field(default_factory=list)
    stopped_because: Text | None = None
    result: Text | None = None
    """Device Farm's. It says nothing of the evidence."""
    problems: list[Text] = Field(default_factory=list)
    cleaned: bool = False

    @property
    def is_open(self) -> bool:
        return self.state not in ("pulled", "void")

    @property
    def may_be_running(self) -> bool:
        return self.state in ("sending", "scheduled")

    @property
    def minutes(self) -> float:
        """What counts towards a ceiling."""
        return (
            0.0 if self.state == "void" else self.reserved_minutes if self.used_minutes is None else self.used_minutes
        )


class Worker(Model):
    """A process that is looking after runs."""

    machine: Text
    pid: Positive
    started: float
    seen: AwareDatetime
    flow_run: Text | None = None
    runs: list[JobId] = Field(default_factory=list)


class BookedModel(Model):
    """What a model's name meant when a campaign first reserved runs of it."""

    origin: Text
    """Its address on the Hub, at a commit."""
    pin: ModelPin | None = None
    """If the name was the inventory's."""


class Ledger(Record):
    """``ledger/devicefarm.json``. It holds ARNs, and so the account's number: don't publish it."""

    runs: dict[JobId, PaidRun] = Field(default_factory=dict)
    workers: dict[Text, Worker] = Field(default_factory=dict)
    models: dict[Text, dict[Text, BookedModel]] = Field(default_factory=dict)
    """By campaign, and by a plan's spelling."""
    without_aar: dict[Text, list[Text]] = Field(default_factory=dict)
    """By campaign, the versions of ExecuTorch that had no AAR when it began. It stays on the next engine for them."""


class Delivery(Record):
    """The last thing that the harness writes on a test host."""

    run: JobId
    manifests: dict[Folder, Sha256]
    not_done: dict[Folder, Text]
    """What has no folder, and why."""
    own_seconds: dict[str, Duration]
    """Time spent on anything but the device and the model."""


class PullReport(Record):
    """``pulls/RUN.json``"""

    run: Text
    service_result: Text
    kept: list[Folder]
    missing: dict[Text, Text]
    """What is not there, or can't be trusted, and why."""
    final: bool
    """False if pulling again could give more."""
    own_seconds: dict[str, Duration] = Field(default_factory=dict)
