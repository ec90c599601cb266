"""Sends a published folder to the Hub, under huggingface_hub's own login. It takes the place of an earlier one."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, DatasetInfo, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled

from execubench.errors import EvidenceError, ExecubenchError
from execubench.hub.client import translate, translated_xet_errors
from execubench.schemas.manifest import Publication
from execubench.store.base import PUBLICATION
from execubench.store.published import is_checked, unlisted_files
from execubench.store.records import read_record

log = logging.getLogger(__name__)

# The Hub gives up on a commit of many thousand files. A folder with fewer than these changes in one commit.
FILES_IN_A_COMMIT = 500
MAX_NAMED = 3


class Uploaded(NamedTuple):
    address: str
    is_public: bool
    deleted: int
    """Files of the earlier publication."""


def upload_dataset(folder: Path, repo: str) -> Uploaded:
    api = HfApi()
    publication = read_record(folder / PUBLICATION, Publication)
    paths = [
        *(each.name for each in unlisted_files(folder) if each.exists()),
        *(each.path for each in publication.files),
    ]
    with _errors_in_words(repo):
        address = api.create_repo(repo, repo_type="dataset", private=True, exist_ok=True)
        before = api.dataset_info(address.repo_id, files_metadata=True)
        earlier = _earlier_files(api, before)
        if not before.private:
            log.warning("The dataset %s is public, so anyone can read what is sent", before.id)
        stale = sorted(earlier - set(paths))
        # What is replaced goes first, so that after any commit the dataset's publication.json lists all its files.
        paths.sort(key=lambda path: (path != PUBLICATION, path not in earlier))
        parent = before.sha
        for operations in _commits(stale, paths, folder):
            message = f"Publish {publication.run_id}"
            parent = api.create_commit(
                address.repo_id, operations, commit_message=message, repo_type="dataset", parent_commit=parent
            ).oid
        if lacking := set(paths) - {each.rfilename for each in api.dataset_info(address.repo_id).siblings or ()}:
            raise ExecubenchError(f"The Hub did not keep {_some(sorted(lacking))}. Check the dataset's .gitignore.")
    return Uploaded(str(address), not before.private, len(stale))


def _earlier_files(api: HfApi, dataset: DatasetInfo) -> set[str]:
    """Return the files that an earlier `publish` sent. Refuse a dataset with any other, which would not verify."""
    present = {each.rfilename: each for each in dataset.siblings or () if is_checked(Path(each.rfilename))}
    ours = set[str]()
    if PUBLICATION in present:
        with tempfile.TemporaryDirectory(prefix="execubench-upload-") as cache:
            file = api.hf_hub_download(
                dataset.id, PUBLICATION, repo_type="dataset", revision=dataset.sha, cache_dir=cache
            )
            try:
                listed = read_record(Path(file), Publication).files
            except EvidenceError:
                raise ExecubenchError(f"The {PUBLICATION} of {dataset.id} can't be read. Name a new dataset.") from None
        ours = {each.name for each in unlisted_files(Path())}
        for each in listed:
            found = present.get(each.path)
            if found and found.size == each.bytes and (not found.lfs or found.lfs.sha256 == each.sha256):
                ours.add(each.path)
    if others := sorted(present.keys() - ours):
        raise ExecubenchError(
            f"{dataset.id} holds files that execubench did not put there, or that were changed since: {_some(others)}. "
            "Nothing was sent or deleted. Name a new dataset, or delete those files."
        )
    return ours & present.keys()


def _commits(stale: Sequence[str], paths: Sequence[str], folder: Path) -> Iterator[list[CommitOperation]]:
    """Yield the operations of each commit. The last deletions go with the first additions."""
    operations: list[CommitOperation] = []
    for path in stale:
        if len(operations) == FILES_IN_A_COMMIT:
            yield operations
            operations = []
        operations.append(CommitOperationDelete(path, is_folder=False))
    for start in range(0, len(paths), FILES_IN_A_COMMIT):
        yield operations + [
            CommitOperationAdd(path, folder / path) for path in paths[start : start + FILES_IN_A_COMMIT]
        ]
        operations = []


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths[:MAX_NAMED]) + (f" and {len(paths) - MAX_NAMED} more" if len(paths) > MAX_NAMED else "")


@contextmanager
def _errors_in_words(repo: str) -> Iterator[None]:
    """The client's own messages may quote a signed URL, so none is passed on."""
    again = "The folder is whole. To send it, run `publish` again."
    try:
        with translated_xet_errors(f"the files of {repo}"):
            yield
    except HFValidationError:
        raise ExecubenchError(f"{repo!r} is no repository name. Write it as OWNER/NAME. {again}") from None
    except (HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled, httpx2.HTTPError, ValueError) as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        advice = {
            401: "Run `hf auth login`. ",
            403: "Use a token that may write there. ",
            412: "It changed meanwhile. ",
        }
        why = translate(error, f"the upload to {repo}", "so the dataset is not up to date")
        raise ExecubenchError(f"{why} {advice.get(status or 0, '')}{again}") from None
    except ExecubenchError as error:
        raise ExecubenchError(f"{error} {again}") from None
