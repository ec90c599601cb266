"""Where a test host can download a model, with no token."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import boto3
import httpx2
from boto3.exceptions import S3UploadFailedError
from botocore.config import Config
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from execubench.common.locations import is_loopback
from execubench.devicefarm.aws.api import NotFoundError, errors_in_words
from execubench.devicefarm.aws.site import REGION, masked
from execubench.errors import ExecubenchError
from execubench.hub.client import METADATA_TIMEOUT_S
from execubench.hub.files import parse_hf_url
from execubench.schemas.job import ModelIdentity

log = logging.getLogger(__name__)

PRESIGNED_FOR_S = 7 * 24 * 3600


@dataclass
class ModelAddresses:
    models: dict[str, ModelIdentity]
    """By sha256."""
    bucket: str | None
    rehearsal: bool
    _found: dict[str, str | None] = field(default_factory=dict)

    def of(self, file: Path, sha256: str) -> str | None:
        """Return the address of a file of this machine, if it is a model that need not travel in the package."""
        if sha256 in self.models and sha256 not in self._found:
            self._found[sha256] = _on_hub(self.models[sha256]) or self._in_bucket(file, sha256)
        return self._found.get(sha256)

    def of_remote(self, model: ModelIdentity) -> str | None:
        """Return the address of a model that is known only by its pin. None if the Hub wants a token for it."""
        if model.origin not in self._found:
            self._found[model.origin] = _on_hub(model, if_unreachable=True)
        return self._found[model.origin]

    def _in_bucket(self, file: Path, sha256: str) -> str | None:
        if not self.bucket:
            return None
        bucket, _, prefix = self.bucket.removeprefix("s3://").partition("/")
        place = {"Bucket": bucket, "Key": f"{prefix.strip('/')}/{sha256}.pte".lstrip("/")}
        with errors_in_words("put_object"):
            s3 = boto3.Session().client("s3", REGION, config=Config(signature_version="s3v4"))
            if self.rehearsal and not is_loopback(s3.meta.endpoint_url):
                return None
        with suppress(NotFoundError), errors_in_words("head_object"):
            if s3.head_object(**place)["ContentLength"] == file.stat().st_size:
                return str(s3.generate_presigned_url("get_object", place, PRESIGNED_FOR_S))
        log.info("Copying %s to the bucket", file.name)
        with errors_in_words("put_object"):
            try:
                s3.upload_file(str(file), **place)
            except S3UploadFailedError as error:
                raise ExecubenchError(f"{masked(error)}. Check farm.model_bucket and the IAM policy.") from None
            return str(s3.generate_presigned_url("get_object", place, PRESIGNED_FOR_S))


def _on_hub(model: ModelIdentity, if_unreachable: bool = False) -> str | None:
    """Return a model's address, if the Hub gives it to anyone. A private or gated file has to travel another way.

    With ``if_unreachable``, a Hub that this machine can't ask is taken to give it.
    """
    if not model.origin.startswith("hf://"):
        return None
    file = parse_hf_url(model.origin)
    url = hf_hub_url(file.repo, file.path, revision=file.revision)
    try:
        if get_hf_file_metadata(url, token=False, timeout=METADATA_TIMEOUT_S).size == model.bytes:
            return url
    except (httpx2.TransportError, OfflineModeIsEnabled):
        return url if if_unreachable else None
    except (HfHubHTTPError, httpx2.HTTPError):
        pass
    log.info("The Hub does not give %s without a token, so it is sent from here", model.name)
    return None
