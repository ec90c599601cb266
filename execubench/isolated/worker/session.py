"""The worker's commands.

ExecuTorch's own TextLLMRunner is not used: from Python it can't ignore the end token, aborts on a character that is
split over tokens, fails on prompts longer than its chunk, and times in whole milliseconds of the wall clock.
"""

import ctypes
import gc
import math
import mmap
import os
import struct
import time
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from execubench.devices.procfs import MEMORY_KEYS, parse_kib
from execubench.isolated.native import bindings
from execubench.isolated.worker.connection import (
    MAX_INTEGER,
    Connection,
    Request,
    RequestError,
    parse_number,
)
from execubench.isolated.worker.inputs import bytes_of, read_inputs
from execubench.isolated.worker.model import LoadedModel, ModelCaller
from execubench.isolated.worker.sampler import NS_PER_MS, TokenSampler, UnsentTokens, index_of_largest
from execubench.pte.codes import CODE_IN_TEXT

MAX_BATCH_MS = 3_600_000
MAX_TEMPERATURE = 100

MAX_TOP = 1024
# What a token gets that the model rules out.
LOWEST = float(np.finfo(np.float32).min)

MAX_EXECUTIONS = 100_000
MAX_DURATION_NS = 3600 * 10**9
SCALAR_FORMATS: dict[type, str] = {bool: "<?", int: "<q", float: "<d"}

MAX_THREADS = 1024
MAX_REST_S = 1
# Longer than a scheduler's tick, at which a running thread's time is counted.
REST_STEP_S = 0.012

KEY_BYTES = 64
VALUE_BYTES = 256
# A BackendOption: its key, and a std::variant, which is its value and then the index of its type.
OPTION = struct.Struct(f"<{KEY_BYTES}s{VALUE_BYTES}sB3x")
OPTION_TYPES = ("bool", "int", "str")
# executorch::runtime::set_option and get_option, which take a backend's name and a Span<BackendOption>.
OPTION_FUNCTION = "_ZN10executorch7runtime10{}_optionEPKcNS0_4SpanINS0_13BackendOptionEEE"


def feed(model: LoadedModel, request: Request, connection: Connection) -> None:
    caller = ModelCaller(model, request, connection)
    logits = caller.feed(caller.read_tokens(request))
    connection.send({"held": caller.position}, b"" if logits is None else logits.tobytes())


def generate(model: LoadedModel, request: Request, connection: Connection) -> None:
    caller = ModelCaller(model, request, connection)
    unseen = caller.read_tokens(request)
    # The last sampled token does not enter the cache.
    cap = request.integer("cap", 1, caller.window - caller.position - len(unseen) + 1)
    end_tokens = request.integers("end_tokens", 0, MAX_INTEGER)
    batch_ns = request.integer("batch_ms", 0, MAX_BATCH_MS) * NS_PER_MS
    temperature = request.real("temperature", 0, MAX_TEMPERATURE)
    sampler = TokenSampler(temperature, request.real("top_p", 0, 1), request.integer("seed", 0, MAX_INTEGER))
    banned = request.integers("banned", 0, caller.vocabulary - 1, optional=True)
    banned_now = banned + request.integers("banned_first", 0, caller.vocabulary - 1, optional=True)

    finish = "length"
    sent_ns = 0
    batch = UnsentTokens()
    for _ in range(cap):
        logits = caller.feed(unseen)
        if logits is None:
            finish = "cancelled"
            break
        if banned_now:
            logits = logits.copy()
            logits[banned_now] = -math.inf
        banned_now = banned
        token = sampler.choose(logits)
        now_ns = time.monotonic_ns()
        batch.add(token, now_ns)
        if token in end_tokens:
            finish = "stop"
            break
        if not connection.batching or now_ns - sent_ns >= batch_ns:
            connection.send({**batch.take(), "encoder_ns": caller.encoder_ns})
            sent_ns = now_ns
        unseen = [token]
    connection.send({**batch.take(), "encoder_ns": caller.encoder_ns, "finish": finish, "held": caller.position})


def score(model: LoadedModel, request: Request, connection: Connection) -> None:
    """Report how likely the model finds given tokens."""
    caller = ModelCaller(model, request, connection)
    tokens = caller.read_tokens(request)
    prompt = request.integer("prompt_tokens", 1, len(tokens) - 1)
    top = request.integer("top", 0, MAX_TOP)
    watched = request.integers("watched", 0, caller.vocabulary - 1)
    if len(watched) % (len(tokens) - prompt):
        raise RequestError("The request's `watched` does not have as many tokens for each position")

    top_tokens: list[int] = []
    values: list[float] = []
    unseen = tokens[:prompt]
    for token, others in zip(tokens[prompt:], np.array_split(watched, len(tokens) - prompt), strict=True):
        logits = caller.feed(unseen)
        if logits is None:
            break
        shifted = logits.astype(np.float64) - logits[index_of_largest(logits)]
        log_probabilities = np.maximum(shifted - np.log(np.exp(shifted).sum()), LOWEST)
        likeliest = np.argsort(-logits, kind="stable")[:top].tolist()
        top_tokens += likeliest
        values += log_probabilities[[token, *likeliest, *others]].tolist()
        unseen = [token]
    connection.send({"top_tokens": top_tokens, "held": caller.position}, np.array(values, np.float32).tobytes())


def execute(model: LoadedModel, request: Request, connection: Connection) -> None:
    executions = request.integer("executions", 1, MAX_EXECUTIONS)
    method = request.integer("method", 0, len(model.methods) - 1)
    inputs = read_inputs(model.signature(method), request)
    times_ns = []
    by_hash = Counter[int]()
    for _ in range(executions):
        times_ns.append(_timed_run(model, method, inputs))
        by_hash[_compared(model, method, request)] += 1
    for output in model.methods[method].get_outputs():
        _send_output(connection, output)
    connection.send({"times_ns": times_ns, "differing": executions - max(by_hash.values())})


def repeat(model: LoadedModel, request: Request, connection: Connection) -> None:
    duration_ns = request.integer("duration_ns", 1, MAX_DURATION_NS)
    period_ns = request.integer("period_ns", 0, MAX_DURATION_NS)
    method = request.integer("method", 0, len(model.methods) - 1)
    inputs = read_inputs(model.signature(method), request)
    by_hash = Counter[int]()
    total_ns = frame = 0
    start_ns = time.monotonic_ns()
    while not frame or time.monotonic_ns() - start_ns < duration_ns:
        total_ns += _timed_run(model, method, inputs)
        by_hash[_compared(model, method, request)] += 1
        frame = max(frame + 1, period_ns and (time.monotonic_ns() - start_ns) // period_ns)
        if (left_ns := start_ns + frame * period_ns - time.monotonic_ns()) > 0:
            time.sleep(left_ns / 1e9)
    counts = {"executions": by_hash.total(), "differing": by_hash.total() - max(by_hash.values())}
    connection.send({**counts, "total_ns": total_ns, "frames": frame})


def _compared(model: LoadedModel, method: int, request: Request) -> int:
    """Return a hash of the last outputs, if the request asks to compare them."""
    outputs = model.methods[method].get_outputs() if request.values("compare") else []
    return hash(tuple(bytes_of(each.contiguous()).tobytes() for each in outputs if isinstance(each, torch.Tensor)))


def encode(model: LoadedModel, request: Request, connection: Connection) -> None:
    method = request.integer("method", 0, len(model.methods) - 1)
    time_ns = _timed_run(model, method, read_inputs(model.signature(method), request))
    outputs = model.methods[method].get_outputs()
    if not outputs or not isinstance(outputs[0], torch.Tensor):
        raise RequestError("The encoder gave no tensor")
    model.context = outputs[0]
    connection.send({"time_ns": time_ns})


def _timed_run(model: LoadedModel, method: int, inputs: list[Any]) -> int:
    model.methods[method].set_inputs(inputs)
    started_ns = time.monotonic_ns()
    try:
        model.methods[method].execute()
    except RuntimeError:
        model.reset()  # A method that has failed refuses to run again.
        raise
    time_ns = time.monotonic_ns() - started_ns
    model.first_run_ns = model.first_run_ns or time_ns
    return time_ns


def _send_output(connection: Connection, output: Any) -> None:
    if isinstance(output, torch.Tensor):
        connection.send({"output": "tensor", "shape": list(output.shape)}, bytes_of(output.contiguous()).tobytes())
    elif type(output) in SCALAR_FORMATS:
        connection.send({"output": type(output).__name__}, struct.pack(SCALAR_FORMATS[type(output)], output))
    else:
        connection.send({"output": "other"})


MODEL_COMMANDS = {each.__name__: each for each in (feed, generate, score, execute, repeat, encode)}


class Commands:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._model: LoadedModel | None = None

    def serve(self) -> NoReturn:
        # A full collection over torch's objects takes tens of milliseconds, and would show as a stall in decoding.
        gc.freeze()
        while True:
            try:
                self._answer(self._connection.receive())
            except RequestError as error:
                self._connection.send({"error": str(error), "code": 0})
            except (RuntimeError, IndexError, ValueError) as error:  # What the bindings raise.
                code = CODE_IN_TEXT.search(str(error))
                self._connection.send({"error": str(error).rstrip("."), "code": int(code[1], 16) if code else 0})

    def _answer(self, request: Request) -> None:
        match request.command:
            case "status":
                self._connection.send(status() | {"first_run_ns": self._model.first_run_ns if self._model else 0})
            case "configure":
                self._configure(request)
            case "rest":
                rest()
                self._connection.send({})
            case "load":
                self._load(request)
            case "reset":
                self._loaded().reset()
                self._connection.send({})
            case "etdump":
                self._connection.send({}, self._loaded().etdump())
            case command if command in MODEL_COMMANDS:
                MODEL_COMMANDS[command](self._loaded(), request, self._connection)
            case _:
                raise RequestError("The command is unknown")

    def _configure(self, request: Request) -> None:
        self._model = None
        bindings()._unsafe_reset_threadpool(request.integer("threads", 1, MAX_THREADS))
        for option in request.values("option"):
            set_backend_option(option)
        self._connection.send(status())

    def _load(self, request: Request) -> None:
        self._model = None  # First, so that two models are never in memory together.
        started_ns = time.monotonic_ns()
        self._model = LoadedModel(request)
        self._connection.send({"load_ns": time.monotonic_ns() - started_ns})

    def _loaded(self) -> LoadedModel:
        if self._model is None:
            raise RequestError("No model is loaded")
        return self._model


def rest() -> None:
    """Return when the pool's threads sleep. They spin for a while after their last work."""
    deadline = time.monotonic() + MAX_REST_S
    while bindings()._threadpool_get_thread_count() > 1 and time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(REST_STEP_S)
        if time.process_time() - before < REST_STEP_S / 10:
            return


def status() -> dict[str, Any]:
    """Describe this process. macOS has neither /proc nor a set of allowed CPUs."""
    proc_status = Path("/proc/self/status")
    return {
        "pid": os.getpid(),
        "threads": bindings()._threadpool_get_thread_count(),
        "backends": bindings()._get_registered_backend_names(),
        "allowed_cpus": sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [],
        "page_bytes": mmap.PAGESIZE,
        **(parse_kib(proc_status.read_text(), MEMORY_KEYS) if proc_status.exists() else {}),
    }


class _Span(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def set_backend_option(text: str) -> None:
    """Set an option that is given as BACKEND:NAME:TYPE:VALUE.

    The bindings have no call for that, so this calls the runtime's own C++ functions. A backend ignores a name that it
    does not know, so the option is read back.
    """
    backend, name, kind, written = text.split(":", 3)
    if kind not in OPTION_TYPES:
        raise RequestError("A backend option's type is unknown")
    key = name.encode()
    value = _option_value(kind, written)
    if len(key) >= KEY_BYTES or len(value) > VALUE_BYTES:
        raise RequestError("A backend option's name or value is too long")
    index = OPTION_TYPES.index(kind)
    was_set = _call_option_function("set", backend, OPTION.pack(key, value, index))
    found = was_set and _call_option_function("get", backend, OPTION.pack(key, b"", (index + 1) % len(OPTION_TYPES)))
    if not found or OPTION.unpack(found)[2] != index or not OPTION.unpack(found)[1].startswith(value):
        raise RequestError(f"{backend} does not take this value of the option {name}")


def _option_value(kind: str, written: str) -> bytes:
    if kind == "bool":
        return struct.pack("<?", parse_number(int, "option", written, 0, 1))
    if kind == "int":
        return struct.pack("<i", parse_number(int, "option", written, -(2**31), 2**31 - 1))
    return written.encode() + b"\0"


def _call_option_function(verb: str, backend: str, option: bytes) -> bytes | None:
    """Return the option as the function has left it, or None if that failed."""
    function = getattr(ctypes.CDLL(bindings().__file__), OPTION_FUNCTION.format(verb), None)
    if function is None:
        raise RequestError("This ExecuTorch's Python bindings don't export the functions for a backend's options")
    function.argtypes = (ctypes.c_char_p, _Span)
    function.restype = ctypes.c_uint32
    memory = ctypes.create_string_buffer(option, OPTION.size)
    error = function(backend.encode(), _Span(ctypes.addressof(memory), 1))
    return None if error else memory.raw
