"""`publish --upload`, by the real client against a Hub on loopback."""

from pathlib import Path

import pytest

from execubench.errors import ExecubenchError
from execubench.publish import upload
from execubench.publish.build import build_publication
from execubench.publish.upload import upload_dataset
from tests.support.alterations import publication_problems
from tests.support.loopback_hub import LoopbackHub
from tests.support.records import recorded_runs

pytestmark = pytest.mark.integration

REPO = "lab/results"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    for number, run in enumerate(recorded_runs("three_labels", folder / "store")):
        build_publication(Path(run["results"]), folder / str(number), None)
    return [folder / str(number) for number in range(3)]


@pytest.fixture
def hub():
    with LoopbackHub() as hub:
        hub.lfs_suffixes = ()
        yield hub


def problems_of_the_dataset(hub, tmp_path):
    for path, data in hub.files(REPO).items():
        (file := tmp_path / "download" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    return publication_problems(tmp_path / "download")


def commits(hub):
    return sum("/commit/" in path for _, path in hub.requests)


def test_a_second_upload_leaves_a_dataset_that_verifies(hub, folders, tmp_path):
    upload_dataset(folders[0], REPO)
    hub.publish(
        REPO, hub.files(REPO) | {".github/check.yml": b"theirs", "publication.json.sig": b"old"}, repo_type="dataset"
    )
    sent = upload_dataset(folders[1], REPO)
    assert problems_of_the_dataset(hub, tmp_path) == []
    assert hub.files(REPO)["publication.json"] == (folders[1] / "publication.json").read_bytes()
    assert {".gitattributes", ".github/check.yml"} <= hub.files(REPO).keys()
    assert "publication.json.sig" not in hub.files(REPO)
    assert (commits(hub), sent.is_public, sent.deleted > 5) == (2, False, True)
    assert upload_dataset(folders[1], REPO).deleted == 0


@pytest.mark.parametrize("theirs", [{"NOTES.md": b"Ours."}, {"raw/mine/data.csv": b"1"}, {"README.md": b"Edited."}])
@pytest.mark.parametrize("is_second", [False, True])
def test_a_dataset_with_someone_elses_file_is_left_as_it_is(hub, folders, theirs, is_second):
    if is_second:
        upload_dataset(folders[0], REPO)
    hub.publish(REPO, before := (hub.files(REPO) if is_second else {}) | theirs, repo_type="dataset")
    with pytest.raises(ExecubenchError, match=f"{next(iter(theirs))}. Nothing was sent or deleted"):
        upload_dataset(folders[1], REPO)
    assert hub.files(REPO) == before


@pytest.mark.parametrize("commits_made", range(4))
def test_an_upload_of_many_commits_that_broke_off_is_put_right_by_the_next(
    hub, folders, tmp_path, monkeypatch, commits_made
):
    upload_dataset(folders[0], REPO)
    monkeypatch.setattr(upload, "FILES_IN_A_COMMIT", 8)
    hub.requests.clear()
    hub.before_request = lambda *_: hub.refuse(REPO, 403 if commits(hub) > commits_made else None)
    with pytest.raises(ExecubenchError, match="may write there"):
        upload_dataset(folders[1], REPO)
    hub.before_request = lambda *_: hub.refuse(REPO, None)
    upload_dataset(folders[2], REPO)
    assert problems_of_the_dataset(hub, tmp_path) == []


def test_a_file_that_was_added_meanwhile_stops_the_commit(hub, folders):
    def add_a_file(_, path):
        if "/preupload/" in path:
            hub.publish(REPO, {"README.md": b"Theirs."}, repo_type="dataset")

    hub.before_request = add_a_file
    with pytest.raises(ExecubenchError, match="It changed meanwhile"):
        upload_dataset(folders[0], REPO)
    assert hub.files(REPO) == {"README.md": b"Theirs."}


def test_a_file_that_the_hub_ignores_is_named(hub, folders):
    hub.publish(REPO, {".gitignore": b"*.csv"}, repo_type="dataset")
    with pytest.raises(ExecubenchError, match=r"did not keep models\.csv"):
        upload_dataset(folders[0], REPO)


def test_it_says_whether_the_dataset_is_public(hub, plain_cli):
    recorded_runs("three_labels", plain_cli.store)
    plain_cli.env["HF_ENDPOINT"] = hub.url
    assert "which is private" in plain_cli("publish", "latest", "--out", "a", "--upload", REPO, forked=False).stdout
    hub.private.clear()
    done = plain_cli("publish", "latest", "--out", "b", "--upload", REPO, "--json", forked=False)
    assert "lab/results is public, so anyone can read" in done.stderr
    assert '"public": true' in done.stdout


@pytest.mark.parametrize("refusal", ["write_token_status", "xet_status"])
def test_an_error_of_xet_is_put_in_words_without_its_address(hub, folders, plain_cli, refusal):
    upload_dataset(folders[0], REPO)
    before = hub.files(REPO)
    hub.lfs_suffixes = ("cells.parquet",)
    setattr(hub, refusal, 403)
    recorded_runs("three_labels", plain_cli.store)
    plain_cli.env |= {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": "0", "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1"}
    said = plain_cli("publish", "latest", "--out", "out", "--upload", REPO, code=1, forked=False).stderr
    assert "storage refuses the files of lab/results (HTTP 403). The folder is whole" in said
    assert "127.0.0.1" not in said
    assert hub.files(REPO) == before
