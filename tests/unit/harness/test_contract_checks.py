"""Each acceptance check fails against a server with the fault that it is about."""

import json
from dataclasses import dataclass, replace

import pytest

from execubench.engines.client import ServerClient, ServerError
from execubench.harness.acceptance import check_server


@dataclass(frozen=True)
class FaultyServer(ServerClient):
    """The real server, with its requests or its events changed on the way."""

    request: object = None
    event: object = None

    def _events(self, route, body, timeout_s):
        if self.request:
            self.request(body)
        for event in super()._events(route, body, timeout_s):
            if self.event:
                self.event(event)
            yield event


def stats(change):
    return lambda event: "x_execuserve" in event and change(event["x_execuserve"])


def add(readings, name, amount):
    readings[name] += amount


def clamp_the_cap(body):
    if len(body.get("prompt", "")) > 4000:
        body["max_tokens"] -= 2


def break_characters(event):
    event.update(json.loads(json.dumps(event, ensure_ascii=False).replace("🦜", "\ufffd\ufffd")))


def forget_statistics_without_text(evidence):
    if evidence["monotonic"]["first_callback_ns"] is None:
        del evidence["runner_stats"]


FAULTS = {
    "caps": {"event": stats(lambda each: add(each["runner_stats"], "generated_tokens", 1))},
    "end-of-sequence": {"event": stats(lambda each: each.update(sampled_tokens=max(1, each["sampled_tokens"] - 1)))},
    "cache-off": {"request": lambda body: body["x_execuserve"].update(cache="on")},
    "cache-on": {"request": lambda body: body["x_execuserve"].update(cache="off")},
    "window": {"request": clamp_the_cap},
    "split-character": {"event": break_characters},
    "special-token": {"event": stats(forget_statistics_without_text)},
    "clocks": {"event": stats(lambda each: add(each["runner_stats"], "inference_end_ms", 500))},
    "prompt-echo": {"event": stats(lambda each: each.update(prompt_text=each["prompt_text"].strip()))},
}


@pytest.mark.parametrize("check", FAULTS)
def test_a_check_finds_its_fault(served, check):
    results = check_server(FaultyServer(served.client.url, served.client.key, **FAULTS[check]))
    found = next(result for result in results if result.check == check)
    assert found.result == "failed"
    assert found.detail


def test_a_server_without_the_contracts_fields_passes_no_check_of_them(served):
    plain = FaultyServer(served.client.url, served.client.key, event=lambda event: event.pop("x_execuserve", None))
    assert [result.check for result in check_server(plain) if result.result != "failed"] == ["capabilities"]


def test_a_wrong_key_is_said_at_once(served):
    with pytest.raises(ServerError, match="401 invalid_api_key"):
        next(check_server(replace(served.client, key="wrong")))


@pytest.mark.parametrize("odd", [{"error": "text"}, {"choices": 3}, {"choices": [None]}, {"x_execuserve": [1]}])
def test_an_event_of_another_shape_fails_a_check(served, odd):
    results = check_server(FaultyServer(served.client.url, served.client.key, event=lambda event: event.update(odd)))
    assert next(result for result in results if result.check == "caps").result == "failed"


def test_the_window_check_is_undecided_without_totals(served, monkeypatch):
    monkeypatch.setattr(ServerClient, "status", lambda self: {})
    assert [result.check for result in check_server(served.client) if result.result == "undecided"] == ["window"]
