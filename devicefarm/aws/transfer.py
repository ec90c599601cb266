"""Files to and from Device Farm's presigned addresses."""

from pathlib import Path

from execubench.common.files import MIB
from execubench.common.transfer import Pace, TooLargeError, TransferError, download, upload
from execubench.errors import EvidenceError, ExecubenchError, TransientError

PACE = Pace(silence_s=120, slowest_bytes_per_s=50_000)


def put(file: Path, url: str) -> None:
    try:
        upload(file, url, PACE)
    except TransferError as error:
        kind = TransientError if error.transient or error.status == 400 else ExecubenchError
        raise kind(f"An upload to AWS failed ({error}).") from None


def get(url: str, to: Path, limit_bytes: int) -> None:
    try:
        with to.open("wb") as file:
            download(url, file, limit_bytes, PACE)
    except TooLargeError:
        raise EvidenceError(f"The archive is over {limit_bytes // MIB:,} MiB, which no job writes.") from None
    except TransferError as error:  # An address that has expired gives 400 or 403, and is listed anew.
        raise TransientError(f"The download from AWS failed ({error}).") from None
