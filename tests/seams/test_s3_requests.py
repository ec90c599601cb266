"""What a store in S3 asks of S3. A campaign has thousands of folders, and a ledger of megabytes."""

import pytest

from execubench.errors import ExecubenchError, TransientError
from execubench.store import s3
from execubench.store.opening import open_store
from tests.support.scripted_farm import campaign_for

pytestmark = pytest.mark.integration


@pytest.fixture
def bucket(s3_bucket, tmp_path, monkeypatch):
    """Return a store, and the list of its requests: each one's operation and status."""
    monkeypatch.setattr(s3, "cache_dir", lambda *parts: tmp_path)
    s3._client.cache_clear()
    store = open_store(f"s3://{s3_bucket}/team")
    requests = []

    def note(model, http_response, **_):
        requests.append((model.name, http_response.status_code))

    for client in (s3._client(), s3._client(single_try=True)):
        client.meta.events.register("after-call.s3", note)
    yield store, requests
    s3._client.cache_clear()


def test_a_campaigns_work_is_looked_up_with_one_listing(bucket, farm):
    store, requests = bucket
    campaign = campaign_for(farm.site, store, devices=["farm:all"], replicates=2)
    requests.clear()
    assert len(campaign.preview().new) > 10
    assert requests == [("GetObject", 404), ("ListObjectsV2", 200)]


def test_a_folder_that_is_known_to_be_uploaded_costs_no_request(bucket):
    store, requests = bucket
    (folder := store.root / "raw/job").mkdir(parents=True)
    (folder / "file").write_text("text")
    store.seal(folder)
    requests.clear()
    assert store.folders("raw", "job") == [folder]
    assert requests == [("ListObjectsV2", 200)]


def test_a_document_is_sent_only_if_it_has_changed(bucket):
    store, requests = bucket
    store.update_document("ledger/a.json", lambda _: "one")
    requests.clear()
    assert store.read_document("ledger/a.json") == "one"
    s3._client().put_object(Bucket=store.bucket, Key="team/ledger/a.json", Body=b"two")
    assert [store.read_document("ledger/a.json") for _ in range(2)] == ["two", "two"]
    assert [status for name, status in requests if name == "GetObject"] == [304, 200, 304]


def test_a_login_that_has_run_out_is_no_network_fault(s3_bucket, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("[default]\nlogin_session = arn:aws:iam::000000000000:user/someone\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(tmp_path))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    s3._client.cache_clear()
    with pytest.raises(ExecubenchError, match="Run `aws login`") as raised:
        open_store(f"s3://{s3_bucket}")
    s3._client.cache_clear()
    assert not isinstance(raised.value, TransientError)
