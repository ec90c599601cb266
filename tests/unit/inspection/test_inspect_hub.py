"""Inspecting a file on a Hub that, like the real one, redirects to a signed address on another origin."""

import re
import traceback
from types import SimpleNamespace
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

from execubench.errors import ExecubenchError, TransientError
from execubench.hub import client
from execubench.inspection.facts import inspect_file
from execubench.pte.program import read_program
from tests.support import ROOT
from tests.support.loopback_hub import LoopbackHub

TINY = ROOT / "tests/fixtures/tiny_llm/tiny.pte"
REPO = "someone/tiny"
FILE = "xnnpack/tiny.pte"
ADDRESS = f"hf://{REPO}/{FILE}"
FILES = {FILE: TINY.read_bytes(), "tokenizer.json": TINY.with_name("tokenizer.json").read_bytes()}


class Storage(LoopbackHub):
    """Notes which bytes of the model it sends. An address that was signed for one range gives no other."""

    def __init__(self):
        super().__init__()
        self.sent = set()
        self.honours_ranges = True

    def answer(self, method, target, headers):
        signed_for = parse_qs(urlsplit(target).query).get("Range")
        if signed_for and signed_for != [headers.get("Range")]:
            return 403, {}, b"Auth failed: invalid range"
        status, answered, body = super().answer(method, target, headers if self.honours_ranges else {})
        if status == 206:
            first = int(re.search(r"\d+", answered["Content-Range"])[0])
            self.sent.update(range(first, first + len(body)))
        return status, answered, body


class Redirecting(LoopbackHub):
    def answer(self, method, target, headers):
        status, answered, body = super().answer(method, target, headers)
        if status in (200, 206) and target.endswith(".pte"):
            query = urlencode({"Signature": "SECRET", "Range": headers.get("Range", "")})
            return 302, {"Location": f"{self.storage.url}{target}?{query}"}, b""
        return status, answered, body


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_dummy")
    monkeypatch.setattr(client, "RETRY_WAITS_S", (0, 0))
    with Storage() as storage, Redirecting() as hub:
        hub.storage = storage
        hub.commit = hub.publish(REPO, FILES)
        storage.publish(REPO, FILES, hub.commit)
        yield hub


def test_it_says_the_same_as_of_a_local_copy_and_fetches_no_weights(hub):
    assert inspect_file(ADDRESS) == inspect_file(str(TINY)) | {"file": f"hf://{REPO}@{hub.commit}/{FILE}"}
    parts = read_program(TINY).account
    assert len(hub.storage.sent) <= parts.program + parts.delegate_blobs + parts.padding < len(FILES[FILE]) / 4
    assert len(hub.storage.requests) < len(read_program(TINY).graphs)


def test_the_token_goes_to_the_hub_alone(hub):
    inspect_file(ADDRESS)
    assert set(hub.authorizations) == {"Bearer hf_dummy"}
    assert set(hub.storage.authorizations) == {None}


def test_an_inventory_name(hub, monkeypatch):
    pin = SimpleNamespace(repo=REPO, revision=hub.commit, file=FILE, tokenizer="tokenizer.json", bytes=len(FILES[FILE]))
    monkeypatch.setattr("execubench.models.inventory.pins.pin_named", lambda name, store: {"tiny-2k": pin}[name])
    assert inspect_file("tiny-2k") == inspect_file(ADDRESS)
    pin.bytes += 1
    with pytest.raises(ExecubenchError, match="not the pinned"):
        inspect_file("tiny-2k")


def test_a_server_that_ignores_ranges_is_refused(hub):
    hub.storage.honours_ranges = False
    with pytest.raises(ExecubenchError, match="in parts"):
        inspect_file(ADDRESS)


def test_a_busy_server_is_tried_again(hub):
    hub.storage.fail_next(2)
    assert inspect_file(ADDRESS)["predicted_peak_bytes"]


@pytest.mark.parametrize(("status", "requests"), [(403, 1), (404, 1), (503, 3)])
def test_a_failure_does_not_show_the_signed_address(hub, status, requests):
    hub.storage.fail_next(9, status)
    with pytest.raises(ExecubenchError, match=f"HTTP {status}") as raised:
        inspect_file(ADDRESS)
    assert "SECRET" not in "".join(traceback.format_exception(raised.value))
    assert len(hub.storage.requests) == requests


def test_reading_has_a_deadline(hub, monkeypatch):
    monkeypatch.setattr(client, "RANGES_DEADLINE_S", 0)
    with pytest.raises(TransientError, match="took over"):
        inspect_file(ADDRESS)


@pytest.mark.parametrize(("content", "named"), [(b"", "is empty"), (b"version https://git-lfs", "Git LFS pointer")])
def test_a_remote_file_that_is_no_program(hub, content, named):
    hub.publish("someone/else", {"model.bin": content})
    with pytest.raises(ExecubenchError, match=named):
        inspect_file("hf://someone/else/model.bin")
