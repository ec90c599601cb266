"""A store in S3, which workers on several machines can share. Each works on a copy in its cache.

A sealed folder is uploaded with its manifest last, so one without a manifest is not there yet. The ledger and the
leases change only by conditional writes.
"""

import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from execubench.common.files import replacing, write_text
from execubench.common.hashing import sha256_text
from execubench.common.locations import cache_dir
from execubench.common.text import slug
from execubench.errors import ExecubenchError, TransientError
from execubench.schemas.manifest import Manifest
from execubench.store.base import DOCUMENT_TIMEOUT_S, Store, listed_names
from execubench.store.opening import LocalStore
from execubench.store.records import MANIFEST, is_sealed, parse_record, seal, seal_problems

SHARED_FILES = ("inventory", "devices")
LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict")
# In the local copy: an empty file for each folder that is known to be whole in S3.
UPLOADED = ".uploaded"
TRANSFERS = 32
NO_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
    exceptions.SSOError,
    exceptions.LoginError,
    exceptions.ProfileNotFound,
)


@cache
def _client(single_try: bool = False) -> Any:
    retries: Any = {"total_max_attempts": 1} if single_try else {"mode": "standard"}
    config = Config(connect_timeout=10, read_timeout=60, retries=retries, max_pool_connections=TRANSFERS)
    return boto3.Session().client("s3", config=config)


@dataclass(frozen=True)
class S3Store(Store):
    root: Path
    bucket: str
    prefix: str
    _documents: dict[str, tuple[bytes | None, str | None]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def opened(cls, bucket: str, prefix: str, marker: str) -> "S3Store":
        store = cls(cache_dir("stores", f"{slug(bucket)}-{sha256_text(f'{bucket}/{prefix}')[:12]}"), bucket, prefix)
        write_text(store.root / marker, store.address)
        with store._errors_in_words():
            for kind in SHARED_FILES:
                (store.root / kind).mkdir(exist_ok=True)
                for name in (each for each in store._listed(kind, "Contents", "Key") if each.endswith(".json")):
                    with replacing(store.root / kind / name) as draft:
                        draft.write_bytes(store._get(f"{kind}/{name}")[0] or b"")
        return store

    @property
    def address(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def folder(self, name: str) -> Path:
        if not (self.root / name).exists():
            with self._errors_in_words():
                self._download(name)
        return self.root / name

    def folders(self, kind: str, containing: str = "") -> list[Path]:
        """Fetch and list the folders. One that a process sealed here, and died before uploading, goes the other way."""
        with self._errors_in_words():
            place = f"{self.address}/{kind}"
            remote = set(listed_names(place, containing, lambda: [*self._listed(kind, "CommonPrefixes", "Prefix")]))

        def exchange(folder: Path) -> None:
            if not folder.exists():
                self.folder(f"{kind}/{folder.name}")
            elif is_sealed(folder) and not self._has(folder) and not seal_problems(folder):
                self.seal(folder)

        local = LocalStore(self.root).folders(kind, containing)
        every = sorted({*local, *(self.root / kind / name for name in remote)})
        # A name is listed from its first file on, so only a note shows that its upload was finished.
        unsure = [each for each in every if not (each.name in remote and each.exists() and self._note(each).exists())]
        with ThreadPoolExecutor(TRANSFERS) as pool:
            list(pool.map(exchange, unsure))
        return [folder for folder in every if folder.exists()]

    def seal(self, folder: Path) -> None:
        seal(folder)
        if self._has(folder):
            return
        name = folder.relative_to(self.root).as_posix()
        listed = parse_record(Manifest, (folder / MANIFEST).read_bytes(), name).files
        with self._errors_in_words():
            for path in (*(each.path for each in listed), MANIFEST):
                _client().upload_file(str(folder / path), self.bucket, self._key(f"{name}/{path}"))
        self._note_as_uploaded(folder)

    def share(self, file: Path) -> None:
        if file.is_relative_to(self.root):
            with self._errors_in_words():
                _client().upload_file(str(file), self.bucket, self._key(file.relative_to(self.root).as_posix()))

    def read_document(self, name: str) -> str | None:
        with self._errors_in_words():
            data = self._get_document(name)[0]
        return None if data is None else data.decode()

    def update_document(self, name: str, change: Callable[[str | None], str]) -> None:
        deadline = time.monotonic() + DOCUMENT_TIMEOUT_S
        while time.monotonic() < deadline:
            with self._errors_in_words():
                before, tag = self._get_document(name)
            after = change(None if before is None else before.decode()).encode()
            with self._errors_in_words():
                if after == before or self._put_if(name, after, tag):
                    return
            time.sleep(random.uniform(0.01, 0.2))
        raise TransientError(f"Other workers kept changing {name} for {DOCUMENT_TIMEOUT_S} s. Run again.")

    def _has(self, folder: Path) -> bool:
        """Say whether a folder of the local copy has been uploaded whole."""
        with self._errors_in_words():
            if found := self._get(f"{folder.relative_to(self.root).as_posix()}/{MANIFEST}")[0] is not None:
                self._note_as_uploaded(folder)
        return found

    def _note(self, folder: Path) -> Path:
        return self.root / UPLOADED / folder.relative_to(self.root)

    def _note_as_uploaded(self, folder: Path) -> None:
        self._note(folder).parent.mkdir(parents=True, exist_ok=True)
        self._note(folder).touch()

    def _get_document(self, name: str) -> tuple[bytes | None, str | None]:
        """Return a document and its ETag. One that has not changed is not sent again: a ledger has megabytes."""
        data, tag = self._documents.get(name, (None, None))
        try:
            data, tag = self._documents[name] = self._get(name, **({"IfNoneMatch": tag} if tag else {}))
        except ClientError as error:
            if error.response["ResponseMetadata"].get("HTTPStatusCode") != HTTPStatus.NOT_MODIFIED:
                raise
        return data, tag

    def _put_if(self, name: str, data: bytes, tag: str | None) -> bool:
        condition = {"IfMatch": tag} if tag else {"IfNoneMatch": "*"}
        try:
            # A conditional write that is repeated after a lost reply would look like a lost race, and be made twice.
            put = _client(single_try=True).put_object(Bucket=self.bucket, Key=self._key(name), Body=data, **condition)
            self._documents[name] = data, put["ETag"]
        except (ClientError, BotoCoreError) as error:
            if isinstance(error, ClientError) and error.response["Error"]["Code"] in LOST_THE_RACE:
                return False
            if self._get(name)[0] != data:  # Otherwise only the reply was lost.
                raise
        return True

    def _download(self, name: str) -> None:
        if (manifest := self._get(f"{name}/{MANIFEST}")[0]) is None:
            return
        (target := self.root / name).parent.mkdir(exist_ok=True)
        staged = Path(tempfile.mkdtemp(dir=self.root, prefix=".staging-"))
        try:
            for entry in parse_record(Manifest, manifest, f"{self.address}/{name}").files:
                (staged / entry.path).parent.mkdir(parents=True, exist_ok=True)
                _client().download_file(self.bucket, self._key(f"{name}/{entry.path}"), str(staged / entry.path))
            (staged / MANIFEST).write_bytes(manifest)
            with suppress(OSError):  # Another process of this machine has just done the same.
                staged.rename(target)
            self._note_as_uploaded(target)
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _get(self, name: str, **condition: str) -> tuple[bytes | None, str | None]:
        try:
            answer = _client().get_object(Bucket=self.bucket, Key=self._key(name), **condition)
        except _client().exceptions.NoSuchKey:
            return None, None
        return answer["Body"].read(), answer["ETag"]

    def _listed(self, kind: str, group: str, member: str) -> Iterator[str]:
        """List the plain names under a prefix. A key can hold anything."""
        prefix = self._key(f"{kind}/")
        for page in (
            _client().get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix, Delimiter="/")
        ):
            names = (each[member].removeprefix(prefix).rstrip("/") for each in page.get(group, []))
            yield from (name for name in names if name[:1].isalnum())

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}".lstrip("/")

    @contextmanager
    def _errors_in_words(self) -> Iterator[None]:
        try:
            yield
        except NO_CREDENTIALS as error:
            cause = f"There are no valid AWS credentials for {self.address} ({type(error).__name__})."
            raise ExecubenchError(f"{cause} Run `aws login` or `aws configure`.") from None
        except ClientError as error:
            busy = error.response["ResponseMetadata"].get("HTTPStatusCode", 500) >= 500
            said = f"S3 answered {error.response['Error']['Code']} for {self.address}. Check the bucket and its policy."
            raise (TransientError if busy else ExecubenchError)(said) from None
        except (BotoCoreError, Boto3Error) as error:
            raise TransientError(f"{self.address} can't be reached ({type(error).__name__}). Run again.") from None
