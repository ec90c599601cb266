"""Runs fixed jobs through the real harness and server against scripted runners, and writes down all that happens.

`python -m tests.support.measurement` writes the transcripts in tests/fixtures/measurement again.
"""

import json
import re
import socket
import struct
import tempfile
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from unittest.mock import patch

from execubench.common.hashing import sha256_file, sha256_text
from execubench.devices.host import Host
from execubench.engines.runners.binary import Binary
from execubench.engines.runners.programs import ExecutorRunner, LlamaMain
from execubench.engines.server.handler import Handler
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.frames import ANNOUNCEMENT, REQUEST_HEADER, decode_request, encode_reply
from execubench.harness.job import LaunchSetup, run_job
from execubench.harness.pairs import run_comparison
from execubench.models.files import ModelFiles
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.device import DeviceRecord
from execubench.schemas.job import Conditions, JobSpec, ModelIdentity
from execubench.schemas.pairs import ArmSpec, ComparisonSpec, Design
from execubench.schemas.protocol import BASELINE, Protocol
from execubench.schemas.workload import Bucket, Pace, Row, WorkloadSpec
from execubench.workloads.contract import CHECKS
from tests.support import ROOT
from tests.support.scripted_engine import RUNTIME, TINY, WITH_TOOLS

FIXTURES = ROOT / "tests/fixtures"
TRANSCRIPTS = FIXTURES / "measurement"
TOKENIZER = TINY / "tokenizer.json"
VOCABULARY = 559
END_TOKEN = 2
KEY = "0" * 32
TIMEOUT_S = 20
# Their values depend on this machine's clock, the release or the source. That they are recorded still counts.
UNSTEADY = re.compile(
    r"(started|ended|first_text|tokenize|idle_sample|t)_ns|client_ttft_ms|e2e_ms|waited_s|started|ended"
    r"|execubench|sources_sha256|spec|device"
)

INPUT = {"dtype": "float32", "shape": [1, 2], "sha256": sha256_file(TOKENIZER)}
TENSOR = {"method": "forward", "inputs": [INPUT], "outputs": [{"dtype": "float32", "shape": [1]}], "executions": 2}
PROMPT = {"prompt": "Light passes"}
TURNS = {"turns": [{"prompt": "Say hello."}, {"prompt": "Again."}]}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "dict", "properties": {}, "required": []}}
QUESTION = {"question": "Who?", "passages": "Newton.", "offer": {"format": "prompted"}}
SEARCH_CALL = '<tool_call>{"name": "search", "arguments": {"query": "who"}}</tool_call>'
SOUND = {
    "method": "text_decoder",
    "encoder": "encoder",
    "inputs": [INPUT],
    "prompt": [5, 6],
    "end_token": END_TOKEN,
    "banned": [[7, 9]],
    "banned_first": [3],
}

LLAMA_MAIN = """#!/bin/sh
for word; do case $word in --prompt_file=*) prompt=$(cat "${word#*=}");; esac; done
echo "llama_main $* $prompt" >> "$EVENTS"
echo "$prompt there"
echo 'PyTorchObserver {"prompt_tokens": 3, "generated_tokens": 1, "model_load_start_ms": 1, "model_load_end_ms": 2,' \\
  '"inference_start_ms": 3, "prompt_eval_end_ms": 4, "inference_end_ms": 5}'
"""
EXECUTOR_RUNNER = """#!/bin/sh
for word; do case $word in --num_executions=*) count=${word#*=};; esac; done
echo "executor_runner $*" >> "$EVENTS"
printf 1234 > output-0.bin
echo "Model executed successfully $count time(s) in 0.5 ms" >&2
"""


class Events:
    """In a file, so that a script can add to them."""

    def __init__(self, path):
        self.path = path

    def add(self, text):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"{text}\n")


class Phone(Host):
    """This machine's shell, with a fixed identity, and sensors that are too warm at first."""

    missing = {}

    def __init__(self, folder, events):
        self.programs_folder = str(folder / "programs")
        self.events = events
        self.skin_c = chain([40.0], repeat(30.0))

    def _probe(self, dumps):
        self.events.add("device: probe")
        about = {"model": "scripted", "os": "none", "os_version": "1", "fingerprint_sha256": "0" * 64}
        return DeviceRecord(id="scripted-1-00000000", kind="host", facts={}, **about)

    def conditions(self, pid):
        return Conditions()

    def footprint_kib(self, pid):
        return None

    def sensors(self, watched):
        return nullcontext(self)

    def heat(self):
        skin_c = next(self.skin_c)
        self.events.add(f"sensors: heat, {skin_c}")
        return {"skin_c": skin_c}

    def pss(self):
        self.events.add("sensors: pss")
        return {"pss_kib": 900}

    def memory_and_clocks(self):
        return {"rss_kib": 1000, "clocks": [{"domain": "policy0", "ceiling_khz": 900, "hardware_max_khz": 1000}]}

    def processor_times(self):
        return {"engine_run_ms": 1, "engine_wait_ms": 0, "busy_ms": 1, "cores": 2}


class ScriptedRunner:
    """Speaks the runner protocol on one connection. Its clock and its reply are always the same."""

    def __init__(self, listener, events, reply):
        self.listener = listener
        self.events = events
        self.reply = reply
        self.threads = None

    def serve(self):
        with self.listener, self.listener.accept()[0] as self.connection, self.connection.makefile("rb") as self.wire:
            self.connection.settimeout(TIMEOUT_S)
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.wire.read(len(KEY))
            while request := self.receive():
                self.answer(*request)

    def receive(self):
        if not (header := self.wire.read(REQUEST_HEADER.size)):
            return None
        command, fields = decode_request(self.wire.read(*REQUEST_HEADER.unpack(header)))
        self.threads = fields["threads"][0] if command == "configure" else self.threads
        said = " ".join(f"{name}={shortened(value)}" for name in sorted(fields) for value in fields[name])
        self.events.add(f"runner with {self.threads} threads: {command} {said}".strip())
        return command, {name: values[0] for name, values in fields.items()}

    def send(self, payload=b"", **values):
        self.connection.sendall(encode_reply(values, payload))

    def answer(self, command, fields):
        match command:
            case "configure" | "status":
                self.send(threads=int(self.threads), backends=["XnnpackBackend"], VmRSS=500)
            case "feed":
                self.send(struct.pack(f"<{VOCABULARY}f", *range(VOCABULARY)))
            case "score":
                count = len(fields["tokens"].split(",")) - int(fields["prompt_tokens"])
                top = count * int(fields["top"])
                floats = count + top + len(re.findall("[0-9]+", fields["watched"]))
                self.send(struct.pack(f"<{floats}f", *[-1] * floats), top_tokens=[4] * top)
            case "execute":
                self.send(b"1234", output=0, shape=[1])
                self.send(times_ns=[1000] * int(fields["executions"]))
            case "repeat":
                self.send(executions=5, total_ns=5000, frames=6, differing=0)
            case "evict":
                self.send(pages=100, cached_pages=0)
            case "generate":
                self.generate(fields)
            case _:
                self.send(load_ns=2000, time_ns=3000)

    def generate(self, fields):
        cap = int(fields["cap"])
        tokens = ([*self.reply, END_TOKEN] if fields["end_tokens"] else self.reply * cap)[:cap]
        start = {"start_ns": 0, "start_wall_ms": 0}
        self.send(**start, tokens=tokens[:1], monotonic_ns=[1000], wall_ms=[0])
        self.receive()  # The request for batches, which follows the first text.
        rest = range(2, len(tokens) + 1)
        held = int(fields["position"]) + len(fields["tokens"].split(",")) + len(rest)
        times = {"monotonic_ns": [1000 * each for each in rest], "wall_ms": [0] * len(rest)}
        self.send(**start, **times, tokens=tokens[1:], finish="done", held=held)


@dataclass(frozen=True, kw_only=True)
class OnScriptedRunners(RunnerEngine):
    name = "scripted"
    events: Events
    reply: str

    @classmethod
    def open(cls, plan, platform, version):
        raise NotImplementedError

    def identity(self, threads, protocol):
        raise NotImplementedError

    def launch_command(self, device):
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(TIMEOUT_S)
        runner = ScriptedRunner(listener, self.events, Tokenizer(TOKENIZER).encode(self.reply))
        threading.Thread(target=runner.serve, daemon=True).start()
        return f"echo {ANNOUNCEMENT} port={listener.getsockname()[1]} key={KEY}"


@dataclass(frozen=True)
class Case:
    workload: str
    rows: list
    """The data of each row. They are written out here, since a change to planned rows changes a key by itself."""
    kind: str = "quality"
    modality: str = "text"
    pte: str = "tiny_llm/tiny.pte"
    protocol: tuple = (("warmups", 0), ("cooldown", "never"))
    reply: str = "Hello there"
    max_tokens: int = 4
    program: str | None = None
    pace: Pace | None = None
    order: str | None = None
    """Of a comparison."""


def tensor_case(workload, rows=(TENSOR,), kind="quality", **others):
    return Case(workload, list(rows), kind, "tensor", "runner/classifier.pte", (("warmups", 2),), **others)


CASES = {
    "speed": Case("speed", [PROMPT] * 2, "speed", protocol=(("warmups", 2),)),
    "speed-sustained": Case("speed", [PROMPT] * 2, "speed", protocol=(("warmups", 1), ("cooldown", "once"))),
    "speed-profiled": Case("speed", [PROMPT | {"profile": [5, 6, 7]}], "speed"),
    "speed-in-short-turns": Case(
        "speed",
        [PROMPT | {"stage": "prefill", "max_tokens": 1}, *[{"stage": "decode", "max_tokens": 3}] * 2],
        "speed",
        protocol=(("warmups", 1),),
    ),
    "smoke": Case("smoke", [TURNS]),
    "smoke-cache-off": Case("smoke", [TURNS], protocol=(("warmups", 0), ("cache_mode", "off"))),
    "multi-if": Case("multi-if", [TURNS]),
    "ifeval": Case("ifeval", [PROMPT]),
    "long-context": Case("long-context", [PROMPT]),
    "gsm8k": Case("gsm8k", [QUESTION]),
    "file": Case("file", [PROMPT | {"system": "Be brief."}]),
    "bfcl": Case(
        "bfcl",
        [
            {"part": "simple_python", "offer": {"format": each}, "functions": [FUNCTION], "turns": ["Add."]}
            for each in ("native", "prompted")
        ],
    ),
    "retrievalqa": Case(
        "retrievalqa",
        [QUESTION | {"mode": each} for each in ("closed-book", "context", "search")],
        reply=SEARCH_CALL,
        max_tokens=80,
    ),
    "contract": Case("contract", [{}] * len(CHECKS), "check"),
    "fidelity": Case(
        "fidelity", [{"prompt": [5, 6], "tokens": [7, 8], "expected": [{"watched": [9]}] * 2}], modality="tokens"
    ),
    "fingerprint": Case("fingerprint", [{"tokens": list(range(5, 35))}], "fingerprint"),
    "tensor": tensor_case("tensor", [TENSOR | {"profile": True}, TENSOR], "tensor"),
    # So short that they have one request.
    "sustained": Case("sustained", [PROMPT | {"turn_count": 2}], "sustained", pace=Pace(minutes=1e-9)),
    "sustained-tensor": tensor_case("sustained", [TENSOR], "sustained", pace=Pace(minutes=1e-7, fps=30)),
    "classify": tensor_case("classify", [TENSOR, TENSOR | {"warm_up": False}]),
    "tensor-fidelity": tensor_case("tensor-fidelity"),
    "transcribe": Case(
        "transcribe", [SOUND] * 2, modality="tensor_to_text", pte="whisper/whisper.pte", protocol=(("warmups", 1),)
    ),
    "llama_main": Case("speed", [PROMPT], "speed", protocol=(("warmups", 1),), program=LLAMA_MAIN),
    "executor_runner": tensor_case("tensor", kind="tensor", program=EXECUTOR_RUNNER),
    "comparison-in-turns": tensor_case("tensor", [TENSOR | {"turn": each} for each in (0, 1)], "tensor", order="turns"),
    "comparison-of-launches": tensor_case("tensor", kind="tensor", order="launches"),
}


def shortened(text):
    return text if len(text) <= 200 else f"{text[:20]}...{sha256_text(text)[:8]}"


def spec_of(case, threads=1):
    is_tensor = case.modality.startswith("tensor")
    names = list(CHECKS) if case.kind == "check" else ["all"] * len(case.rows)
    about = {"kind": case.kind, "modality": case.modality, "max_tokens": case.max_tokens, "method_sha256": "0" * 64}
    rows = [
        Row(id=str(number), bucket=name, data=data, cool_first="turn" not in data)
        for number, (name, data) in enumerate(zip(names, case.rows, strict=True))
    ]
    buckets = [Bucket(name=name, pace=case.pace, **about) for name in dict.fromkeys(names)]
    model = ModelIdentity(
        name="model",
        origin="a fixture",
        sha256=sha256_file(FIXTURES / case.pte),
        bytes=1,
        tokenizer_sha256=sha256_file(TOKENIZER),
        chat_template_sha256=None,
        window=0 if is_tensor else 2048,
        backends=[],
    )
    timing = {LLAMA_MAIN: "runner_wall_clock", EXECUTOR_RUNNER: "runner_log"}.get(case.program, RUNTIME.timing_source)
    return JobSpec(
        model=model,
        device_id="scripted-1-00000000",
        runtime=RUNTIME.model_copy(update={"threads": threads, "timing_source": timing}),
        protocol=Protocol(**BASELINE | {"sample_period_ms": None, "heat_period_ms": 10} | dict(case.protocol)),
        workloads=[WorkloadSpec(name=case.workload, uses_chat_template=True, buckets=buckets, rows=rows)],
        replicate=1,
    )


def engine_of(case, folder, events):
    if not case.program:
        return OnScriptedRunners(events=events, reply=case.reply, backend_options={"XnnpackBackend.option": True})
    program = folder / "program"
    program.write_text(case.program)
    kind = LlamaMain if case.program == LLAMA_MAIN else ExecutorRunner
    return kind(Binary.read(program, {"EVENTS": str(events.path)}), None)


@contextmanager
def noting_http(events):
    """Note what the client sends, which is what ExecuServe gets too."""
    route = Handler._route

    def noted(self, body):
        events.add(f"server: {self.command} {self.path} {json.dumps(steady(json.loads(body or 'null')))}")
        route(self, body)

    with patch.object(Handler, "_route", noted):
        yield


def steady(value):
    if isinstance(value, dict):
        return {name: "*" if UNSTEADY.fullmatch(name) else steady(value[name]) for name in sorted(value)}
    if isinstance(value, list):
        return list(map(steady, value)) if len(value) < 20 else shortened(json.dumps(list(map(steady, value))))
    return shortened(value) if isinstance(value, str) else value


def records_in(folder):
    """Yield the names of a folder's files, and its records."""
    for file in sorted(folder.iterdir()):
        yield f"file: {file.name}"
        if file.suffix == ".jsonl" or file.name in ("job.json", "comparison.json"):
            text = file.read_text("utf-8")
            for record in map(json.loads, text.split("\n")[:-1] if file.suffix == ".jsonl" else [text]):
                yield json.dumps(steady(record))


def transcript(case, folder):
    events = Events(folder / "events")
    device = Phone(folder, events)
    files = ModelFiles("model", FIXTURES / case.pte, TOKENIZER, WITH_TOOLS, {INPUT["sha256"]: TOKENIZER})
    engine = engine_of(case, folder, events)
    # Whether this machine has a program that reports a launch's peak memory must not count.
    no_reporters = patch("execubench.engines.runners.programs.PEAK_REPORTERS", ())
    no_chance = patch.multiple("secrets", choice=lambda sides: sides[0], randbelow=lambda limit: 0)
    with noting_http(events), no_reporters, no_chance:
        if case.order:
            arms = tuple(ArmSpec(launch=spec_of(case, threads)) for threads in (1, 2))
            design = Design(margin=0.05, comparisons=1, critical_t={2: 3, 4: 3}, order=case.order)
            setups = [LaunchSetup(files=files, engine=engine)] * 2
            record = run_comparison(ComparisonSpec(arms=arms, design=design), folder / "work", setups, device)
        else:
            record = run_job(spec_of(case), folder / "work", files, device, engine)
    assert record.state == "complete", record.failure
    sent = events.path.read_text("utf-8").replace(f"{FIXTURES}/", "")
    sent = re.sub(r"--prompt_file=\S+", "--prompt_file=*", sent)
    return sent + f"key: {record.spec.cache_key()}\n" + "".join(f"{line}\n" for line in records_in(folder / "work"))


if __name__ == "__main__":
    TRANSCRIPTS.mkdir(exist_ok=True)
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            text = transcript(case, Path(scratch))
        (TRANSCRIPTS / f"{name}.txt").write_text(text, "utf-8")
        print(f'"{name}": "{sha256_text(text)[:12]}",')
