"""The host server, over HTTP and the real runtime."""

import json
import signal
import subprocess
from pathlib import Path

import httpx2
import openai
import psutil
import pytest

from benchmarks.baseline import bare_runner
from execubench.engines.base import Ask
from execubench.host.local import local_model
from execubench.schemas.plan import ModelEntry
from execubench.workloads.base import user
from tests.support import TINY, Cli, copy_of_tiny, wait_for

WINDOW = 2048
PARROT = "Here: 🦜 é 日本"


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.client.url}/v1", api_key=served.client.key, max_retries=0) as client:
        yield client


@pytest.fixture
def http(served):
    with httpx2.Client(base_url=served.client.url, headers={"x-api-key": served.client.key}, timeout=60) as client:
        yield client


def chat(client, text, **options):
    return client.chat.completions.create(model="tiny", messages=[user(text)], **options)


def test_host_serve_answers_the_official_client_and_passes_every_check(tmp_path, runtime):
    cli = Cli(tmp_path)
    with cli.start("host", "serve", TINY, "--port", "0", "--threads", "1", "--json") as process:
        address = json.loads(process.stdout.readline())
        with openai.OpenAI(base_url=address["url"], api_key=address["key"]) as client:
            assert [model.id for model in client.models.list()] == ["tiny"]
            reply = chat(client, "Say hello.").choices[0]
        assert (reply.message.content, reply.finish_reason) == ("Hello!", "stop")
        checks = cli.json("host", "check", address["url"], "--key", address["key"])["checks"]
        assert [check["result"] for check in checks] == ["passed"] * 10
        (server,) = psutil.Process(process.pid).children()
        assert address["key"] not in " ".join(server.cmdline())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
    assert not server.is_running()


def test_host_run_writes_its_record(tmp_path, runtime):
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
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")


def test_the_text_equals_text_llm_runners(served, runtime, tiny, tmp_path):
    questions = ["What is the capital of France?", "What is 12 + 30?", "Say hello.", "Tell me of dragons."]
    prompts = [tiny.files.chat_template.render([user(text)]) for text in questions] + ["What is the", "Which day"]
    with bare_runner(runtime, tiny.files, tmp_path / "log") as runner:
        for prompt in prompts:
            pieces = runner.call({"prompt": prompt, "max_tokens": 24, "text": True}, 120)["pieces"]
            ours = served.client.generate(Ask(prompt, 24), 60, lambda: 0)
            assert (ours.reply, ours.sampled_tokens) == ("".join(pieces).removesuffix("<|im_end|>"), len(pieces))


def test_a_prompt_of_many_chunks_can_fill_the_window_exactly(client, served):
    assert served.client.status()["resident"][0]["prefill_chunk"] == 64
    full = client.completions.create(model="tiny", prompt=" a" * 2000, max_tokens=48, extra_body={"ignore_eos": True})
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (WINDOW, "length")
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
    assert (stopped.message.content, stopped.finish_reason) == ("Here: 🦜 ", "stop")
    options = {"temperature": 2, "max_tokens": 60, "extra_body": {"ignore_eos": True, "x_execuserve": {"cache": "off"}}}
    texts = [chat(client, "Sing.", seed=seed, **options).choices[0].message.content for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


def test_one_thread_means_one_thread(http, served):
    """OpenMP starts a team in any thread that has not limited it, and that changed prefill speed tenfold."""
    server = psutil.Process(served.process.pid)
    http.get("/health")
    idle = {thread.id for thread in server.threads()}
    http.post("/v1/completions", json={"prompt": " a" * 500, "max_tokens": 2}).raise_for_status()
    assert {thread.id for thread in server.threads()} <= idle


def test_leaving_cancels_a_request(served):
    failed = served.client.status()["totals"]["failed"]
    exchange = served.client.generate(Ask(" a" * 40, 2000, ignore_eos=True), 0.02, lambda: 0)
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


def test_a_recurrent_state_is_cleared_for_a_cold_request(tmp_path, runtime):
    pte = copy_of_tiny(tmp_path)
    script = Path(__file__).with_name("fixtures") / "export_recurrent.py"
    subprocess.run([runtime.python, "-I", script, pte], check=True, capture_output=True, timeout=300)
    with local_model(ModelEntry(model=str(pte)), None, threads=1) as model:

        def ask(prompt, reuse):
            exchange = model.client.generate(Ask(prompt, 1, reuse_cache=reuse, ignore_eos=True), 60, lambda: 0)
            return exchange.reply, exchange.cached_tokens

        short, longer = ask(" a a", False), ask(" a a a", False)
        assert short[0] != longer[0], "the reply shows the state"
        assert ask(" a a", True) == short, "the state can't be wound back"
        assert ask(" a a a", True) == (longer[0], 2), "but it can be continued"
