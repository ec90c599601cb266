"""The server, over HTTP and the real runtime."""

import json
import signal
from importlib import import_module

import httpx2
import psutil
import pytest

from benchmarks.baseline import text_llm_runner
from execubench.common.hashing import sha256_file
from execubench.engines.requests import Generate
from execubench.host import local_model
from execubench.schemas.plan import ModelEntry
from execubench.workloads.base import user
from tests.support import PROGRAMS, TINY, Cli, wait_for

pytestmark = pytest.mark.integration

WINDOW = 2048
PARROT = "Here: 🦜 é 日本"


@pytest.fixture
def openai():
    """Imported only for these tests, since it takes a second."""
    return import_module("openai")


@pytest.fixture
def client(served, openai):
    with openai.OpenAI(base_url=f"{served.client.url}/v1", api_key=served.client.key, max_retries=0) as client:
        yield client


@pytest.fixture
def http(served):
    with httpx2.Client(base_url=served.client.url, headers={"x-api-key": served.client.key}, timeout=60) as client:
        yield client


def chat(client, text, **options):
    return client.chat.completions.create(model="tiny", messages=[user(text)], **options)


def test_host_serve_answers_the_official_client_and_passes_every_check(tmp_path, openai):
    cli = Cli(tmp_path)
    with cli.start("host", "serve", TINY, "--port", "0", "--threads", "1", "--json") as process:
        address = json.loads(process.stdout.readline())
        with openai.OpenAI(base_url=address["url"], api_key=address["key"]) as client:
            assert [model.id for model in client.models.list()] == ["tiny"]
            reply = chat(client, "Say hello.").choices[0]
        assert reply.message.content == "Hello!"
        assert reply.finish_reason == "stop"
        checks = cli.json("host", "check", address["url"], "--key", address["key"])["checks"]
        assert [check["result"] for check in checks] == ["passed"] * 10
        family = psutil.Process(process.pid).children()
        assert family
        assert address["key"] not in " ".join(word for each in family for word in each.cmdline())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert psutil.wait_procs(family, timeout=30)[1] == []


def test_host_run_writes_its_record(tmp_path):
    tokenizer = TINY.with_name("tokenizer.json")
    done = Cli(tmp_path)("host", "run", TINY, tokenizer, "--prompt", "Show me a parrot.", "--out", "one.json")
    record = json.loads((tmp_path / "one.json").read_text())
    assert done.stdout == record["reply"] + "\n" == PARROT + "\n"
    assert record["decode_steps"] == len(record["engine_stats"]["token_times_ns"]) - 1


def test_streaming_never_splits_a_character(client):
    *chunks, last = chat(client, "Show me a parrot.", stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(pieces) == PARROT
    assert last.usage.completion_tokens > len(pieces), "some characters took several tokens"
    assert chunks[0].choices[0].delta.role == "assistant"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_the_text_equals_text_llm_runners(served, runtime, tiny, tmp_path):
    questions = ["What is the capital of France?", "What is 12 + 30?", "Say hello.", "Tell me of dragons."]
    prompts = [tiny.files.chat_template.render([user(text)]) for text in questions] + ["What is the", "Which day"]
    with text_llm_runner(runtime, tiny.files, 1, tmp_path / "log") as runner:
        for prompt in prompts:
            pieces = runner.call({"prompt": prompt, "max_tokens": 24, "text": True}, 120)["pieces"]
            ours = served.client.generate(Generate(prompt, 24), 60, lambda: 0)
            assert ours.reply == "".join(pieces).removesuffix("<|im_end|>")
            assert ours.sampled_tokens == len(pieces)


def test_a_prompt_of_many_chunks_can_fill_the_window_exactly(client, served, openai):
    assert served.client.status()["resident"][0]["prefill_chunk"] == 64
    full = client.completions.create(model="tiny", prompt=" a" * 2000, max_tokens=48, extra_body={"ignore_eos": True})
    assert full.usage.total_tokens == WINDOW
    assert full.choices[0].finish_reason == "length"
    uncapped = client.completions.create(model="tiny", prompt=" a" * 2040, extra_body={"ignore_eos": True})
    assert uncapped.usage.total_tokens == WINDOW
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt=" a" * 2000, max_tokens=49, stream=True)
    assert refusal.value.code == "context_overflow"
    assert chat(client, "Say hello.").choices[0].message.content == "Hello!"


def test_an_answer_can_depend_on_an_earlier_chunk(client):
    first = "My locker number is 318. Please confirm that you have noted it."
    said = {"role": "assistant", "content": chat(client, first).choices[0].message.content}
    messages = [user(first), said, user("What is my locker number?")]
    warm, cold = (
        client.chat.completions.create(model="tiny", messages=messages, extra_body={"x_execuserve": {"cache": cache}})
        for cache in ("on", "off")
    )
    assert warm.usage.prompt_tokens_details.cached_tokens > cold.usage.prompt_tokens_details.cached_tokens == 0
    assert "318" in warm.choices[0].message.content
    assert warm.choices[0].message.content == cold.choices[0].message.content


def test_stop_strings_and_seeded_sampling(client):
    stopped = chat(client, "Show me a parrot.", stop=["é 日"]).choices[0]
    assert stopped.message.content == "Here: 🦜 "
    assert stopped.finish_reason == "stop"
    options = {"temperature": 2, "max_tokens": 60, "extra_body": {"ignore_eos": True, "x_execuserve": {"cache": "off"}}}
    texts = [chat(client, "Sing.", seed=seed, **options).choices[0].message.content for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_leaving_cancels_a_request(served):
    failed = served.client.status()["totals"]["failed"]
    exchange = served.client.generate(Generate(" a" * 40, 2000, ignore_eos=True), 0.02, lambda: 0)
    assert exchange.status == "timeout"
    wait_for(lambda: served.client.status()["totals"]["failed"] == failed + 1, 30)


def test_access_needs_the_key_and_a_loopback_name(http, served):
    assert http.get("/health", headers={"x-api-key": ""}).status_code == 200
    assert http.get("/v1/models", headers={"x-api-key": "wrong"}).json()["error"]["code"] == "invalid_api_key"
    assert http.get("/v1/models", headers={"Host": "localhost.example.com"}).status_code == 403
    assert {each.laddr.ip for each in psutil.Process(served.process.pid).net_connections()} == {"127.0.0.1"}
    assert served.client.key not in served.log.read_text()


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": ""}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "a", "max_tokens": 0}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": "a", "n": 2}', 400),
        (b'{"prompt": "a", "x_execuserve": {"cache": "of"}}', 400),
        (b'{"prompt": "a", "model": "other"}', 404),
        (b" " * (5 * 2**20), 413),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests_get_an_error_body(http, body, status):
    response = http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def serve_fixture(name):
    """Serve a program of the runner's fixtures with the tiny model's tokenizer."""
    entry = ModelEntry(model=str(PROGRAMS / f"{name}.pte"), tokenizer=str(TINY.with_name("tokenizer.json")))
    return local_model(entry, None, threads=1)


def ask(model, prompt, reuse, cap=1):
    exchange = model.client.generate(Generate(prompt, cap, reuse_cache=reuse, ignore_eos=True), 60, lambda: 0)
    return exchange.reply, exchange.cached_tokens


def test_a_recurrent_state_is_cleared_for_a_cold_request():
    with serve_fixture("recurrent") as model:
        short = ask(model, " a a", False)
        longer = ask(model, " a a a", False)
        assert short[0] != longer[0], "the reply shows the state"
        assert ask(model, " a a", True) == short, "the state can't be wound back"
        assert ask(model, " a a a", True) == (longer[0], 2), "but it can be continued"


def test_a_ring_cache_is_continued_but_never_wound_back():
    start = " one two three four five six"
    with serve_fixture("ring") as model:
        cold = ask(model, start, False)
        continued = ask(model, f"{start} seven eight nine ten", True)
        assert continued[1] == len(model.model.tokenizer.encode_raw(start))
        assert ask(model, start, True) == cold, "the ring has lost the early tokens, so they run again"


def test_an_llm_takes_its_weights_from_the_ptd_beside_it():
    with serve_fixture("successor") as model:
        (*_, last) = model.model.tokenizer.encode_raw(" a")
        assert ask(model, " a", False)[0] == model.model.tokenizer.decode([last + 3])
        assert model.model.identity.data_sha256 == sha256_file(PROGRAMS / "successor.ptd")


def test_tokens_after_a_stop_string_are_not_counted_and_the_cache_stays_right(client):
    whole = chat(client, "Show me a parrot.")
    stopped = chat(client, "Show me a parrot.", stop=[":"], max_tokens=500, extra_body={"ignore_eos": True})
    assert stopped.choices[0].message.content == "Here"
    assert (
        len(stopped.x_execuserve["token_times_ns"]) == stopped.usage.completion_tokens < whole.usage.completion_tokens
    )
    assert chat(client, "Show me a parrot.").choices[0].message.content == PARROT


def test_a_request_that_outlives_its_runner_can_not_change_the_log():
    """A job's folder is sealed once its engine has stopped."""
    with serve_fixture("recurrent") as model:
        model.process.stop()
        before = model.log.read_bytes()
        assert model.client.generate(Generate(" a", 1), 60, lambda: 0).status == "error"
        assert model.log.read_bytes() == before


@pytest.mark.parametrize("name", ["lfm2_2_5", "qwen2_5", "llama3_2"])
def test_arguments_in_openais_form_reach_a_template_as_an_object(cases, third_party_data, name):
    history = json.loads((cases / "replies/openai-history.json").read_text())
    entry = ModelEntry(model=str(TINY), chat_template=str(third_party_data / f"third-party/templates/{name}.jinja"))
    function = history["messages"][1]["tool_calls"][0]["function"]
    answers = []
    with local_model(entry, None, threads=1) as model:
        for arguments in (function["arguments"], {"city": "Oslo"}, "{broken"):
            function["arguments"] = arguments
            url = f"{model.client.url}/apply-template"
            answers.append(httpx2.post(url, json=history, headers={"x-api-key": model.client.key}, timeout=60))
    assert "Oslo" in answers[0].json()["prompt"]
    assert answers[0].json() == answers[1].json()
    assert answers[2].status_code == 400
