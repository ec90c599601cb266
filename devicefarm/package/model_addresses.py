"""Where a test host can download a model, with no token. No address is handed on before a byte has come through it."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import S3UploadFailedError
from botocore.config import Config
from huggingface_hub import constants, hf_hub_url

from execubench.common.locations import is_loopback
from execubench.common.transfer import TransferError, UnreachableError, served_bytes
from execubench.devicefarm.aws.api import NotFoundError, errors_in_words
from execubench.devicefarm.aws.site import REGION, masked
from execubench.errors import ExecubenchError, TransientError
from execubench.hub.files import parse_hf_url
from execubench.schemas.job import ModelIdentity
from execubench.schemas.plan import FarmSettings

log = logging.getLogger(__name__)

# A test host can't reach a mirror that HF_ENDPOINT names, or any S3 but Amazon's.
PUBLIC_HUB = "https://huggingface.co"
PUBLIC_S3 = re.compile(r"https://[a-z0-9.-]+(?<!\.vpce)\.amazonaws\.com/?")
TIMEOUT_S = 30
PRESIGNED_FOR = timedelta(days=7)
# From the end of the queue to the download, and from the last check of an address to ScheduleRun.
SPARE = timedelta(minutes=20)


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    model: ModelIdentity
    expires: datetime | None = None

    def prove(self) -> None:
        """Fetch a byte through it, as the test host would."""
        try:
            size = served_bytes(self.url, TIMEOUT_S)
        except UnreachableError as error:
            raise OutOfReachError(f"The address of {self.model.name} can't be reached ({error}).") from None
        except TransferError as error:
            kind = TransientError if error.transient else NotServedError
            raise kind(f"The address of {self.model.name} gave {error}, so no phone was booked.") from None
        if size != self.model.bytes:
            raise NotServedError(f"The address of {self.model.name} holds another file, so no phone was booked.")


class NotServedError(ExecubenchError):
    pass


class OutOfReachError(TransientError):
    pass


def needed_until(settings: FarmSettings) -> datetime:
    """Return how long an address must last for a run that is sent now."""
    return datetime.now(UTC) + timedelta(minutes=settings.max_queue_minutes) + SPARE


@dataclass
class ModelAddresses:
    models: dict[str, ModelIdentity]
    """By sha256."""
    settings: FarmSettings
    rehearsal: bool
    given: dict[str, Address | None] = field(default_factory=dict)
    """By sha256. None for a model that travels in the package."""
    _not_on_hub: set[str] = field(default_factory=set)

    def of(self, file: Path, sha256: str) -> str | None:
        """Return the address of a file of this machine, if it is a model that need not travel in the package."""
        if (model := self.models.get(sha256)) and sha256 not in self.given:
            self.given[sha256] = self._on_hub(model) or self._in_bucket(file, model)
        return address.url if (address := self.given.get(sha256)) else None

    def of_remote(self, model: ModelIdentity) -> str | None:
        """Return the address of a model that is known only by its pin. None if it has to be fetched here first."""
        if model.sha256 not in self.given and (address := self._on_hub(model)):
            self.given[model.sha256] = address
        return address.url if (address := self.given.get(model.sha256)) else None

    def _on_hub(self, model: ModelIdentity) -> Address | None:
        """Return a model's address, if the public Hub gives it to anyone. A busy Hub is a transient error."""
        if not model.origin.startswith("hf://") or constants.HF_HUB_OFFLINE or model.sha256 in self._not_on_hub:
            return None
        file = parse_hf_url(model.origin)
        url = hf_hub_url(file.repo, file.path, revision=file.revision, endpoint=None if self.rehearsal else PUBLIC_HUB)
        try:
            (address := Address(url, model)).prove()
        except OutOfReachError:
            log.info("The public Hub can't be reached to prove that it has %s, so that is sent from here", model.name)
        except NotServedError:
            log.info("The public Hub does not give %s without a token, so it is sent from here", model.name)
        else:
            return address
        self._not_on_hub.add(model.sha256)
        return None

    def _in_bucket(self, file: Path, model: ModelIdentity) -> Address | None:
        if not self.settings.model_bucket:
            return None
        bucket, _, prefix = self.settings.model_bucket.removeprefix("s3://").partition("/")
        place = {"Bucket": bucket, "Key": f"{prefix.strip('/')}/{model.sha256}.pte".lstrip("/")}
        with errors_in_words("head_bucket"):
            session = boto3.Session()
            s3 = _s3(session, REGION)
            if self.rehearsal and not is_loopback(s3.meta.endpoint_url):
                return None
            if not self.rehearsal and not PUBLIC_S3.fullmatch(s3.meta.endpoint_url):
                raise ExecubenchError(
                    "AWS's configuration names an S3 endpoint that a test host may not reach. Unset that endpoint, or "
                    "leave out farm.model_bucket, so that the model travels in the test package."
                )
            self._expiry(session)  # Before gigabytes are copied.
            # An address is signed for one region, and a redirect to another voids it.
            headers = s3.head_bucket(Bucket=bucket)["ResponseMetadata"]["HTTPHeaders"]
            s3 = _s3(session, headers.get("x-amz-bucket-region", REGION))
        _copy(file, s3, place)
        with errors_in_words("get_object"):
            expires = self._expiry(session)
            url = s3.generate_presigned_url("get_object", place, int(PRESIGNED_FOR.total_seconds()))
        (address := Address(url, model, expires)).prove()
        return address

    def _expiry(self, session: Any) -> datetime:
        """Return the end of an address that is signed now. It dies with the credentials that sign it."""
        now = datetime.now(UTC)
        credentials = session.get_credentials()
        if credentials is None or not credentials.get_frozen_credentials().token:
            return now + PRESIGNED_FOR
        # botocore has no public name for it. Without it, the credentials are refused.
        end: datetime | None = getattr(credentials, "_expiry_time", None)
        if end and end > needed_until(self.settings):
            return min(end, now + PRESIGNED_FOR)
        when = f"in {(end - now).total_seconds() / 60:.0f} minutes" if end else "at a time that they don't state"
        raise ExecubenchError(
            f"These AWS credentials expire {when}, and the model's address with them, but a run may queue for "
            f"{self.settings.max_queue_minutes} minutes. Use access keys or a role with a longer session, or leave out "
            "farm.model_bucket, so that the model travels in the test package."
        )


def _s3(session: Any, region: str) -> Any:
    # In the default style an address is on the global endpoint, which redirects for a new bucket's first day.
    return session.client("s3", region, config=Config(signature_version="s3v4", s3={"addressing_style": "virtual"}))


def _copy(file: Path, s3: Any, place: dict[str, str]) -> None:
    with suppress(NotFoundError), errors_in_words("head_object"):
        if s3.head_object(**place)["ContentLength"] == file.stat().st_size:
            return
    log.info("Copying %s to the bucket", file.name)
    with errors_in_words("put_object"):
        try:
            s3.upload_file(str(file), **place)
        except S3UploadFailedError as error:
            raise ExecubenchError(f"{masked(error)}. Check farm.model_bucket and the IAM policy.") from None
