"""Uploads are named by their hash, and used again while they are valid."""

import json
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from execubench.common.files import MIB
from execubench.common.hashing import sha256_file
from execubench.common.transfer import CONTENT_TYPE, Pace, TransferError, upload
from execubench.devicefarm.aws.api import Farm, Json, NotFoundError
from execubench.devicefarm.aws.site import masked
from execubench.errors import ExecubenchError, TransientError

log = logging.getLogger(__name__)

APP = "ANDROID_APP"
PACKAGE = "APPIUM_PYTHON_TEST_PACKAGE"
SPEC = "APPIUM_PYTHON_TEST_SPEC"
SUFFIXES = {APP: "apk", PACKAGE: "zip", SPEC: "yml"}
# Uploads are kept for 30 days, and a run can queue for one.
MAX_AGE = timedelta(days=28)

PACE = Pace(silence_s=120, slowest_bytes_per_s=50_000)


def ensure_upload(farm: Farm, file: Path, kind: str) -> str:
    """Upload a file unless it is there already, and return its ARN once Device Farm has accepted it."""
    name = f"execubench-{sha256_file(file)[:32]}.{SUFFIXES[kind]}"
    # Each run has a spec of its own, so there is none to find.
    for each in farm.listed("list_uploads", "uploads", arn=farm.site.project, type=kind) if kind != SPEC else ():
        if each.get("name") == name and _is_valid(each):
            return str(each["arn"])
    if (size := file.stat().st_size) > MIB:
        log.info("Uploading the test package (%s MiB)", f"{size // MIB:,}")
    return _upload(farm, file, kind, name)


def is_still_usable(farm: Farm, arn: str) -> bool:
    """Say whether an upload will still be there when a run that is sent now gets its phone."""
    with suppress(NotFoundError):
        return _is_valid(farm.call("get_upload", arn=arn)["upload"])
    return False


def _is_valid(upload: Json) -> bool:
    created = upload.get("created")
    return upload.get("status") == "SUCCEEDED" and created is not None and datetime.now(UTC) - created < MAX_AGE


def _upload(farm: Farm, file: Path, kind: str, name: str) -> str:
    made = farm.call("create_upload", projectArn=farm.site.project, name=name, type=kind, contentType=CONTENT_TYPE)
    arn = made["upload"]["arn"]
    try:
        _put(file, made["upload"]["url"])
        _await_verdict(farm, arn, kind)
    except ExecubenchError:
        with suppress(ExecubenchError):
            farm.call("delete_upload", arn=arn)
        raise
    return str(arn)


def _await_verdict(farm: Farm, arn: str, kind: str) -> None:
    patience = farm.site.patience
    deadline = time.monotonic() + patience.upload
    upload = Json()
    while time.monotonic() < deadline:
        with suppress(NotFoundError):
            upload = farm.call("get_upload", arn=arn)["upload"]
        if upload.get("status") == "SUCCEEDED":
            return
        if upload.get("status") == "FAILED":
            raise ExecubenchError(f"Device Farm rejected the {kind} upload: {masked(_reason(upload))}")
        time.sleep(patience.poll / 5)
    raise ExecubenchError(f"The {kind} upload is still {upload.get('status')} after {patience.upload:g} s. Run again.")


def _reason(upload: Json) -> object:
    with suppress(ValueError, KeyError, TypeError):
        metadata = json.loads(upload["metadata"])
        return f"{metadata['errorCode']}. {metadata.get('errorMessage', '')}"
    return upload.get("message", "it gives no reason")


def _put(file: Path, url: str) -> None:
    try:
        upload(file, url, PACE)
    except TransferError as error:
        kind = TransientError if error.transient or error.status == 400 else ExecubenchError
        raise kind(f"An upload to AWS failed ({error}).") from None
