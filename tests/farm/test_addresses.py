"""A model's address is proved before a phone is paid for."""

from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest
from huggingface_hub import constants

from execubench.devicefarm.package import model_addresses
from execubench.devicefarm.package.model_addresses import ModelAddresses
from execubench.errors import ExecubenchError, TransientError
from execubench.schemas.plan import FarmSettings
from tests.support import TINY
from tests.support.isolation import NOWHERE
from tests.support.loopback_hub import LoopbackHub

pytestmark = pytest.mark.integration

COMMIT = "a" * 40
FILES = {"tiny.pte": TINY.read_bytes()}


@pytest.fixture
def hubs(monkeypatch):
    """The public Hub, and the mirror that HF_ENDPOINT names. Both have the model."""
    with LoopbackHub() as public, LoopbackHub() as mirror:
        monkeypatch.setattr(model_addresses, "PUBLIC_HUB", public.url)
        for hub in (public, mirror):
            hub.publish("acme/tiny", FILES, COMMIT)
        yield public, mirror


@pytest.fixture
def address_of(tiny):
    def find(rehearsal=False, origin=f"hf://acme/tiny@{COMMIT}/tiny.pte", **settings):
        model = tiny.identity.model_copy(update={"origin": origin})
        addresses = ModelAddresses({model.sha256: model}, FarmSettings(**settings), rehearsal)
        addresses.of(TINY, model.sha256)
        return addresses.given[model.sha256]

    return find


@pytest.fixture
def in_bucket(address_of, s3_bucket):
    return lambda bucket=s3_bucket, **settings: address_of(
        True, "local file", model_bucket=f"s3://{bucket}", **settings
    )


def test_a_test_host_gets_the_public_hubs_address_and_one_byte_proves_it(hubs, address_of, monkeypatch, tmp_path):
    public, mirror = hubs
    monkeypatch.setenv("HF_TOKEN", "planted")
    assert address_of().url == f"{public.url}/acme/tiny/resolve/{COMMIT}/tiny.pte"
    assert (public.requests, public.authorizations) == ([("GET", f"/acme/tiny/resolve/{COMMIT}/tiny.pte")], [None])
    assert address_of(rehearsal=True).url.startswith(mirror.url)


@pytest.mark.parametrize("fault", ["only in the mirror", "gated", "other bytes", "out of reach", "offline"])
def test_a_model_that_the_public_hub_does_not_prove_travels_in_the_package(hubs, address_of, monkeypatch, fault):
    public, _ = hubs
    {
        "only in the mirror": lambda: public.delete("acme/tiny"),
        "gated": lambda: public.refuse("acme/tiny", 401),
        "other bytes": lambda: public.publish("acme/tiny", {"tiny.pte": b"other"}, COMMIT),
        "out of reach": lambda: monkeypatch.setattr(model_addresses, "PUBLIC_HUB", NOWHERE),
        "offline": lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
    }[fault]()
    assert address_of() is None


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_hub_is_not_taken_for_a_private_model(hubs, address_of, status):
    hubs[0].fail_next(1, status)
    with pytest.raises(TransientError, match=f"HTTP {status}"):
        address_of()
    assert address_of().url.startswith(hubs[0].url)


def test_an_address_is_signed_for_the_buckets_own_region(in_bucket):
    s3 = boto3.client("s3", "eu-west-1")
    s3.create_bucket(Bucket="far-away", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    address = in_bucket("far-away")
    assert "/eu-west-1/s3/" in parse_qs(urlsplit(address.url).query)["X-Amz-Credential"][0]
    assert address.expires > datetime.now(UTC) + timedelta(days=6)


def test_an_address_names_the_bucket_as_its_host(monkeypatch):
    """In the default style, botocore signs for the global endpoint."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://localhost:9")
    s3 = model_addresses._s3(boto3.Session(), "us-west-2")
    url = s3.generate_presigned_url("get_object", {"Bucket": "models", "Key": "a.pte"})
    assert urlsplit(url).hostname == "models.localhost"


def test_an_s3_that_only_the_operator_reaches_is_refused(address_of, s3_bucket):
    with pytest.raises(ExecubenchError, match="a test host may not reach"):
        address_of(False, "local file", model_bucket=f"s3://{s3_bucket}")


@pytest.mark.parametrize(("minutes", "said"), [(16, "in 16 minutes"), (130, "in 130 minutes"), (None, "don't state")])
def test_credentials_that_do_not_outlast_the_queue_are_refused(in_bucket, s3_bucket, monkeypatch, minutes, said):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    if minutes:
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat())
    with pytest.raises(ExecubenchError, match=f"{said}.*queue for 120 minutes"):
        in_bucket()
    assert boto3.client("s3").list_objects_v2(Bucket=s3_bucket)["KeyCount"] == 0


def test_an_address_ends_with_its_credentials(in_bucket, monkeypatch):
    end = datetime.now(UTC) + timedelta(minutes=60)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", end.isoformat())
    assert in_bucket(max_queue_minutes=30).expires == end
