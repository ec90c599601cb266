"""Which Device Farm is meant: Amazon's, or a rehearsal on loopback."""

import os
import re
from dataclasses import dataclass, field

from execubench.common.locations import is_loopback
from execubench.errors import ExecubenchError

REGION = "us-west-2"
PROJECT = "EXECUBENCH_PROJECT_ARN"
ENDPOINT = "AWS_ENDPOINT_URL_DEVICE_FARM"
# A rehearsal's server sets these two to 1: it has no phone; it has no Python 3.12 for x86-64 Linux.
ON_HOST = "EXECUBENCH_REHEARSAL_ON_HOST"
NATIVE = "EXECUBENCH_REHEARSAL_NATIVE"


@dataclass(frozen=True)
class Patience:
    """In seconds."""

    poll: float
    listing_lag: float
    """A run that is not listed this long after it was sent does not exist."""
    upload: float
    outage: float
    retry_delays: tuple[float, ...]
    """Before each further attempt at an upload or a pull."""


AMAZON = Patience(poll=10, listing_lag=300, upload=600, outage=900, retry_delays=(10, 30, 60))
REHEARSAL = Patience(poll=0.1, listing_lag=1, upload=5, outage=20, retry_delays=(0.1, 0.1, 0.1))


@dataclass(frozen=True)
class Site:
    project_arn: str | None = field(default=None, repr=False)
    endpoint: str | None = None
    on_host: bool = False
    native: bool = False

    @classmethod
    def from_environment(cls, project_arn: str | None = None) -> "Site":
        endpoint = os.environ.get(ENDPOINT) or os.environ.get("AWS_ENDPOINT_URL")
        on_host, native = (is_loopback(endpoint) and os.environ.get(name) == "1" for name in (ON_HOST, NATIVE))
        return cls(project_arn or os.environ.get(PROJECT), endpoint, on_host, native)

    def as_environment(self) -> dict[str, str]:
        flags = {ON_HOST: str(int(self.on_host)), NATIVE: str(int(self.native))}
        return {PROJECT: self.project, ENDPOINT: self.endpoint or "", **flags}

    @property
    def rehearsal(self) -> bool:
        return is_loopback(self.endpoint)

    @property
    def patience(self) -> Patience:
        return REHEARSAL if self.rehearsal else AMAZON

    @property
    def project(self) -> str:
        return self.require_project()

    def require_project(self) -> str:
        if not self.project_arn:
            raise ExecubenchError(
                f"No Device Farm project is named. Set {PROJECT}, or pass --project-arn at a terminal; "
                "docs/tasks/campaign.md says how to make one. `execubench devicefarm rehearse` needs none."
            )
        return checked_arn(self.project_arn, "project")


def checked_arn(arn: str, kind: str) -> str:
    if not re.fullmatch(rf"arn:aws:devicefarm:{REGION}:[0-9]*:{kind}:[\w/:-]{{1,900}}", arn.strip()):
        raise ExecubenchError(f"That is no {kind} ARN. One reads arn:aws:devicefarm:{REGION}:ACCOUNT:{kind}:ID.")
    return arn.strip()


def masked(text: object) -> str:
    """Remove what is private from a message.

    Amazon's messages can hold the account's number and presigned addresses.
    """
    return re.sub(r"(?<![0-9])[0-9]{12}(?![0-9])", "ACCOUNT", re.sub(r"https?://\S+", "<address>", str(text)))[:500]
