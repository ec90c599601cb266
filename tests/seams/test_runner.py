"""The runner protocol. Every form of runner passes every test."""

import json
import random
import shlex
import socket
import struct
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from scipy.special import log_softmax

from execubench.devices.host import Host
from execubench.engines.aar.engine import why_not_callable
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.engines.tensors import execute, tensor_input
from execubench.engines.wire.frames import ADDRESS, MAX_REQUEST_BYTES, REQUEST_HEADER, convention_fields, joined
from execubench.engines.wire.runner import Runner, RunnerError, RunnerLostError, launch_runner
from execubench.engines.wire.self_test import EXPECTED
from execubench.isolated.worker.sampler import TokenSampler
from execubench.pte.codes import NOT_FOUND, OPERATOR_MISSING
from execubench.pte.llm import Convention, llm_metadata
from execubench.pte.program import read_program
from scripts.check_exporters import IN_TESTS, try_export
from tests.support import EXPORTS, PROGRAMS, TINY, skip
from tests.support.runner_forms import aar_engine, launch_command, why_missing

pytestmark = pytest.mark.integration

KNOWN = json.loads(EXPECTED.read_text())
CALL = convention_fields(Convention(window=2048, chunk=64)) | {"position": 0, "tokens": joined(KNOWN["prompt"])}
GREEDY = CALL | {"cap": 64, "end_tokens": "", "temperature": 0, "top_p": 1, "seed": 0, "batch_ms": 0}
WIDTHS = {"bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8}
WIDTHS |= {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


def require(form):
    if reason := why_missing(form):
        skip(reason)


@contextmanager
def launched(form, folder, version="1.5.1", cpu="cortex-a76"):
    require(form)
    with launch_runner(Host(), launch_command(form, version, cpu), folder / "log") as process:
        process.runner.call("configure", threads=1)
        process.runner.built_as = form
        process.runner.form = form.removesuffix("-sanitized")
        yield process


@pytest.fixture(scope="module", params=["builtin", "sanitized", "arm", "python", "aar", "aar-sanitized"])
def form(request):
    require(request.param)
    return request.param


@pytest.fixture(scope="module")
def process(form, tmp_path_factory):
    folder = tmp_path_factory.mktemp(form)
    with launched(form, folder) as process:
        yield process
        assert process.death() is None, (folder / "log").read_text()


@pytest.fixture
def runner(process):
    return process.runner


def described(runner, program, methods):
    if runner.form != "aar":
        return {}
    tables = read_program(program)
    for method in (tables.methods[name] for name in methods):
        if why := why_not_callable(method):
            pytest.skip(f"planning keeps this from Android's library: {why}")
    return aar_engine().load_fields(tables, methods)


def load(runner, program, method="forward", data=(), profile=0):
    fields = described(runner, program, [method] if isinstance(method, str) else method)
    runner.call("load", program=str(program), method=method, data=list(map(str, data)), profile=profile, **fields)


def test_thirty_resets_leave_the_memory_flat(runner):
    if runner.form not in ("builtin", "aar") or "sanitized" in runner.built_as:
        pytest.skip("another allocator or process holds this runner's memory")
    load(runner, TINY)
    sizes = []
    for _ in range(35):
        runner.call("reset")
        generate(runner, cap=2)
        sizes.append(runner.call("status").values["RssAnon"])
    assert max(sizes[5:]) - max(sizes[:5]) < 400


def test_the_runner_gives_up_the_shield_that_adbd_hands_down(form, tmp_path):
    if form != "builtin" or Host().run("unshare -m true").code:
        pytest.skip("a file plays the kernel's, which takes a mount namespace")
    (score := tmp_path / "score").write_text("-9")
    shielded = f"mount --bind {score} /proc/$$/oom_score_adj && {launch_command(form)}"
    with launch_runner(Host(), f"exec unshare -m sh -c {shlex.quote(shielded)}", tmp_path / "log"):
        assert score.read_text()[0] == "0"


def replies(runner):
    found = [runner.receive(60).values]
    while "finish" not in found[-1]:
        found.append(runner.receive(60).values)
    return found


def generate(runner, **fields):
    """Return the replies as one."""
    runner.send("generate", **GREEDY | fields)
    *batches, last = replies(runner)
    lists = ("tokens", "monotonic_ns", "wall_ms")
    return last | {name: [each for batch in (*batches, last) for each in batch[name]] for name in lists}


def logits(runner, **fields):
    return np.frombuffer(runner.call("feed", **CALL | fields).payload, np.float32)


def tensor(folder, array, shape=None):
    path = folder / f"input: {array.dtype} {array.size}.bin"
    array.tofile(path)
    return tensor_input(shape or array.shape, str(path))


def outputs(runner, *inputs, executions=1):
    return execute(runner, inputs, executions, 60)[1]


def test_the_status_describes_the_process(process):
    status = process.runner.call("configure", threads=2).values
    itself = psutil.Process(status["pid"])
    assert status["pid"] == process.pid
    assert status["threads"] == 2
    assert "XnnpackBackend" in status["backends"]
    assert status["allowed_cpus"] == itself.cpu_affinity()
    assert status["page_bytes"] == 4096
    assert status["VmRSS"] * 1024 == pytest.approx(itself.memory_info().rss, rel=0.2)
    assert set(itself.environ()) <= {"LD_LIBRARY_PATH", "EXECUBENCH_VULKAN"}
    assert {each.laddr.ip for each in itself.net_connections()} == {"127.0.0.1"}
    assert psutil.CONN_LISTEN not in {each.status for each in itself.net_connections()}
    assert process.runner.call("configure", threads=1).values["threads"] == 1


def test_one_thread_means_one_thread(process):
    """OpenMP starts a team in any thread that has not limited it, and that changed prefill speed tenfold."""
    load(process.runner, TINY)
    idle = psutil.Process(process.pid).num_threads()
    logits(process.runner, tokens=joined([5] * 100))
    assert psutil.Process(process.pid).num_threads() == idle


@pytest.mark.parametrize("chunk", [64, 7, 1])
def test_any_chunk_gives_the_known_tokens_with_a_time_for_each(runner, chunk):
    load(runner, TINY)
    reply = generate(runner, chunk=chunk, end_tokens="2,900")
    times = [reply["start_ns"], *reply["monotonic_ns"]]
    assert reply["tokens"] == KNOWN["reply"]
    assert reply["finish"] == "stop"
    assert reply["held"] == len(KNOWN["prompt"]) + len(KNOWN["reply"]) - 1
    assert times == sorted(set(times))
    assert len(reply["monotonic_ns"]) == len(reply["wall_ms"]) == len(KNOWN["reply"])


def test_a_generation_goes_on_from_the_cache_and_can_fill_the_window(runner):
    load(runner, TINY)
    logits(runner, tokens=joined(KNOWN["prompt"][:30]))
    window = len(KNOWN["prompt"]) + 2
    reply = generate(runner, position=30, tokens=joined(KNOWN["prompt"][30:]), window=window, cap=3)
    assert reply["tokens"] == KNOWN["reply"][:3]
    assert reply["finish"] == "length"
    assert reply["held"] == window


def test_scores_are_the_log_softmax_of_the_logits_at_each_step(runner):
    load(runner, TINY)
    prompt = KNOWN["prompt"]
    scored = [*KNOWN["reply"][:2], 5]
    reply = runner.call(
        "score", **CALL | {"tokens": joined(prompt + scored)}, prompt_tokens=len(prompt), top=4, watched="7,8,9"
    )
    rows = [logits(runner)]
    rows += [logits(runner, position=len(prompt) + at, tokens=str(token)) for at, token in enumerate(scored[:-1])]
    expected = log_softmax(np.array(rows, np.float64), axis=1)
    top = np.argsort(-expected, axis=1)[:, :4]
    found = np.frombuffer(reply.payload, np.float32).reshape(3, 6)
    assert reply.values["top_tokens"] == top.ravel().tolist()
    assert found[:, 0] == pytest.approx(expected[range(3), scored], abs=1e-5)
    assert found[:, 5] == pytest.approx(expected[range(3), [7, 8, 9]], abs=1e-5)
    assert found[:, 1:5] == pytest.approx(np.take_along_axis(expected, top, 1), abs=1e-5)
    with pytest.raises(RunnerError, match="prompt_tokens"):
        runner.call("score", **CALL, prompt_tokens=len(prompt), top=0)


@pytest.mark.parametrize("top_p", [1, 0.9])
def test_sampling_follows_the_seed_and_the_logits(runner, top_p):
    load(runner, TINY)
    short = {"tokens": "5,6,7"}
    row = logits(runner, **short)
    drawn = [generate(runner, **short, cap=1, temperature=5, top_p=top_p, seed=seed)["tokens"][0] for seed in range(20)]
    assert drawn == [TokenSampler(5, top_p, seed).choose(row) for seed in range(20)]
    assert len(set(drawn)) > 10


def test_tokens_come_one_by_one_until_the_client_asks_for_batches_and_a_cancel_stops_them(runner):
    load(runner, PROGRAMS / "logits.pte", "float32")
    endless = {"tokens": "558", "window": 2**31 - 1, "cap": 2**30, "batch_ms": 20}
    runner.send("generate", **GREEDY | endless)
    singly = [runner.receive(60).values["tokens"] for _ in range(3)]
    runner.send("batch")
    while len(runner.receive(60).values["tokens"]) < 2:
        pass
    runner.send("cancel")
    assert singly == [[558]] * 3
    assert replies(runner)[-1]["finish"] == "cancelled"
    runner.send("cancel")
    assert generate(runner, tokens="1", cap=2)["tokens"] == [2, 3], "a late cancel does not reach the next request"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_logits_of_any_float_type_after_int32_tokens(runner, dtype):
    load(runner, PROGRAMS / "logits.pte", dtype)
    assert generate(runner, tokens="7", cap=3)["tokens"] == [8, 9, 10]
    assert logits(runner, tokens="7")[6:11].tolist() == [-2, -1, 0, -1, -2]


@pytest.mark.parametrize("name", IN_TESTS)
def test_other_exporters_files_pass_the_load_check_and_give_transformers_tokens(runner, name):
    pte = EXPORTS / f"{name}.pte"
    methods = llm_metadata(read_program(pte), pte.name).convention.methods
    agreed, difference = try_export(runner, pte, **described(runner, pte, methods))
    if name.endswith("8da4w"):  # Four bits of random weights give other tokens.
        assert difference is not None
    else:
        assert agreed == [True] * (2 if name == "optimum-gemma3-default" else 3)


def decoder_for(runner, pte):
    metadata = llm_metadata(read_program(pte), pte.name)
    load(runner, pte, metadata.convention.methods)
    return Decoder(runner, metadata)


def reply_to(decoder, prompt, cap):
    cached = decoder.keep_prefix_of(prompt)
    return [each.token for batch in decoder.generate(prompt[cached:], cap, Sampling()) for each in batch.sampled]


@pytest.mark.parametrize("name", ["fixed_chunk", "fixed_text", "selected_logits"])
@pytest.mark.parametrize("length", [1, 4, 6, 11])
def test_a_padded_chunk_and_selected_logits_give_the_last_real_tokens_row_up_to_the_window(runner, name, length):
    decoder = decoder_for(runner, PROGRAMS / f"{name}.pte")
    text = list(range(7, 7 + length))
    while len(text) < decoder.metadata.window:
        text.append((text[-1] + text[(len(text) - 1) // 2]) % 500)
    assert reply_to(decoder, text[:length], len(text) - length) == text[length:]


def test_a_callers_cache_survives_changes_of_method_and_fills_the_window(runner):
    decoder = decoder_for(runner, EXPORTS / "qualcomm-llama-static.pte")
    text = random.Random(0).choices(range(3, 559), k=127)
    singly = [decoder.logits_after([token], at) for at, token in enumerate(text)]
    for start, end in ((0, 20), (20, 21), (21, 60), (5, 127)):
        assert list(decoder.logits_after(text[start:end], start)) == pytest.approx(list(singly[end - 1]), abs=1e-4)
    with pytest.raises(RunnerError, match="cache is full"):
        decoder.logits_after([3], 127)


def test_a_callers_cache_may_be_quantized_with_its_mask_and_logits(runner):
    decoder = decoder_for(runner, PROGRAMS / "quantized_cache.pte")
    assert reply_to(decoder, [1, 2, 3], 4) == [6, 12, 24, 48]
    assert list(decoder.logits_after([5], 0)[3:8]) == [-2, -1, 0, -1, -2]


def test_each_of_several_loaded_methods_can_run(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", ["float32", "dynamic"])
    ones = tensor(tmp_path, np.ones((3, 2), np.float32))
    assert execute(runner, [ones], 1, 60, method=1)[1][0].payload == np.full(6, 2, np.float32).tobytes()
    with pytest.raises(RunnerError, match="out of bounds"):
        execute(runner, [ones], 1, 60, method=2)


def test_a_nan_among_the_logits_is_an_error(runner):
    load(runner, PROGRAMS / "logits.pte", "nan")
    with pytest.raises(RunnerError, match="not finite"):
        generate(runner, tokens="0")


def test_reset_clears_a_recurrent_state(runner):
    load(runner, PROGRAMS / "recurrent.pte")
    assert generate(runner, tokens="0", cap=2)["tokens"] == [41, 42]
    assert generate(runner, tokens="0", cap=1)["tokens"] == [43]
    runner.call("reset")
    assert generate(runner, tokens="0", cap=1)["tokens"] == [41]


def test_weights_come_from_a_ptd(runner):
    if runner.form == "aar":
        with pytest.raises(RunnerError, match=r"takes no \.ptd"):
            load(runner, PROGRAMS / "successor.pte", data=[PROGRAMS / "successor.ptd"])
        return
    load(runner, PROGRAMS / "successor.pte", data=[PROGRAMS / "successor.ptd"])
    assert generate(runner, tokens="10", cap=2)["tokens"] == [13, 16]


@pytest.mark.parametrize("dtype", WIDTHS)
def test_tensors_of_every_type_pass_through_unchanged(runner, tmp_path, dtype):
    load(runner, PROGRAMS / "methods.pte", dtype)
    bits = np.array([[1, 0, 0], [1, 1, 0]] if dtype == "bool" else [[1, 2, 3], [4, 5, 6]], f"u{WIDTHS[dtype]}")
    (transposed,) = outputs(runner, tensor(tmp_path, bits))
    assert transposed.values == {"output": "tensor", "shape": [3, 2]}
    assert transposed.payload == bits.T.tobytes()


def test_scalars_go_in_and_come_out(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", "scalars")
    scaled, count = outputs(runner, tensor(tmp_path, np.float32([2, 4])), "int:3", "float:0.5", "bool:1")
    assert scaled.payload == np.float32([4, 5]).tobytes()
    assert count.values == {"output": "int"}
    assert count.payload == struct.pack("<q", 3)


def test_an_input_may_be_smaller_than_its_bound(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", "dynamic")
    (doubled,) = outputs(runner, tensor(tmp_path, np.ones((3, 2), np.float32)))
    assert doubled.values["shape"] == [3, 2]
    assert doubled.payload == np.full(6, 2, np.float32).tobytes()
    with pytest.raises(RunnerError, match="outside the method's bounds"):
        outputs(runner, tensor(tmp_path, np.ones((9, 2), np.float32)))


def test_bytes_are_row_major_whatever_the_methods_memory_order(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", "channels_last")
    image = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)
    (transformed,) = outputs(runner, tensor(tmp_path, image))
    assert transformed.payload == (image * np.float32([1, 2, 3]).reshape(1, 3, 1, 1)).tobytes()


def test_each_execution_gets_the_same_input_though_the_method_writes_over_it(form, runner, tmp_path):
    load(runner, PROGRAMS / "unplanned.pte")
    if form == "python":
        with pytest.raises(RunnerError, match="returns an unplanned input"):
            outputs(runner, tensor(tmp_path, np.float32([1, 2, 3])))
        return
    times_ns, found, _ = execute(runner, [tensor(tmp_path, np.float32([1, 2, 3]))], 5, 60)
    assert found[-1].payload == np.float32([4, 6, 8]).tobytes()
    assert len(times_ns) == 5
    assert min(times_ns) > 0


def test_executions_whose_outputs_differ_are_counted_and_the_first_is_timed(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", "dynamic")
    assert runner.call("status").values["first_run_ns"] == 0
    steady = execute(runner, [tensor(tmp_path, np.ones((3, 2), np.float32))], 5, 60, compare=True)
    assert steady.differing == 0
    assert 0 < runner.call("status").values["first_run_ns"] <= steady.times_ns[0]

    load(runner, PROGRAMS / "recurrent.pte")
    inputs = [tensor(tmp_path, np.int64([[0]])), tensor(tmp_path, np.int64([0]))]
    assert [execute(runner, inputs, 5, 60, compare=each).differing for each in (True, False)] == [4, 0]


def test_a_failed_execution_leaves_the_method_usable(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", "lookup")
    table = tensor(tmp_path, np.float32([5, 6, 7, 8]))
    with pytest.raises(RunnerError, match="0x12"):
        outputs(runner, table, tensor(tmp_path, np.int64([4])))
    assert outputs(runner, table, tensor(tmp_path, np.int64([3])))[0].payload == np.float32([8]).tobytes()


def test_a_profile_is_an_etdump_that_names_the_kernels(runner, tmp_path):
    if runner.form == "aar":
        with pytest.raises(RunnerError, match="gives no profile"):
            load(runner, PROGRAMS / "methods.pte", "dynamic", profile=1)
        return
    load(runner, PROGRAMS / "methods.pte", "dynamic", profile=1)
    outputs(runner, tensor(tmp_path, np.ones((3, 2), np.float32)))
    dump = runner.call("etdump").payload
    assert b"ED00" in dump[:16]
    assert b"native_call_mul.out" in dump


@pytest.mark.parametrize(
    ("program", "code"), [(PROGRAMS / "vulkan.pte", NOT_FOUND), (PROGRAMS / "vendor.pte", OPERATOR_MISSING)]
)
def test_a_missing_backend_or_operator_gives_its_code(runner, program, code):
    with pytest.raises(RunnerError) as failure:
        load(runner, program)
    assert failure.value.code == code
    with pytest.raises(RunnerError, match="No model is loaded"):
        logits(runner)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": "559"}, "out of bounds"),
        ({"tokens": "-1"}, "out of bounds"),
        ({"tokens": "1,x"}, "no integer"),
        ({"tokens": ""}, "is empty"),
        ({"tokens": []}, "is missing"),
        ({"position": 2040}, "does not fit the window"),
        ({"position": 2048}, "out of bounds"),
        ({"cap": 2048}, "out of bounds"),
        ({"chunk": 0}, "out of bounds"),
        ({"cache": "other"}, "is unknown"),
        ({"cache": "none"}, "does not take the inputs"),
        ({"padded": 1, "chunk": 2**31 - 1}, "not the method's"),
        ({"seed": 2**64}, "seed"),
        ({"temperature": "nan"}, "out of bounds"),
        ({"top_p": ""}, "no number"),
    ],
    ids=str,
)
def test_a_field_out_of_bounds_is_refused(runner, fields, message):
    load(runner, TINY)
    with pytest.raises(RunnerError, match=message):
        generate(runner, **fields)


def test_inputs_that_do_not_fit_are_refused(runner, tmp_path):
    load(runner, PROGRAMS / "methods.pte", "float32")
    cases = [
        ([], "takes 1 inputs"),
        (["int:1"], "another kind"),
        ([tensor(tmp_path, np.ones(6, np.float32))], "outside the method's bounds"),
        ([tensor(tmp_path, np.ones(5, np.float32), (2, 3))], "another size"),
        ([tensor(tmp_path, np.ones(7, np.float32), (2, 3))], "another size"),
        ([tensor_input((2, 3), str(tmp_path / "none"))], "is missing"),
    ]
    for inputs, message in cases:
        with pytest.raises(RunnerError, match=message):
            outputs(runner, *inputs)


def test_mangled_requests_get_an_answer_and_never_end_the_runner(runner):
    chance = random.Random(0)
    junk = ["", "-", "0", "1", "-1", "63", "9" * 30, "1,,2", "1e9", "é\udcff", ":", "tensor:1,1:", "tensor:9999999999:"]
    load(runner, TINY)
    refused = 0
    for _ in range(300):
        fields = GREEDY | {"tokens": "5,6", "cap": 2, "input": [chance.choice(junk)] * 2, "executions": 1, "method": 0}
        fields |= {name: chance.choice(junk) for name in chance.sample(sorted(fields), 2)}
        command = chance.choice(["generate", "generate", "feed", "execute", "etdump", *junk[:2]])
        runner.send(command, **fields)
        try:
            while "held" not in runner.receive(60).values:
                pass
        except RunnerError as error:
            assert not isinstance(error, RunnerLostError)
            refused += 1
    assert 100 < refused < 300


@contextmanager
def unconnected(form):
    """Yield a runner that waits for its client, with a way to connect to it, and its key."""
    with Host().stream(launch_command(form)) as stream:
        port, key = ADDRESS.search(stream.read_until(b"\n", 120)).groups()
        yield stream, lambda: socket.create_connection(("127.0.0.1", int(port)), 60), key.encode()


def test_only_the_key_opens_it_and_it_ends_with_its_connection_even_while_it_computes(form):
    with unconnected(form) as (stream, connect, key):
        with connect() as stranger:
            stranger.sendall(b"0" * len(key))
            assert stranger.recv(1) == b""
        with connect() as client:
            client.sendall(key)
            runner = Runner(client)
            runner.form = form.removesuffix("-sanitized")
            load(runner, PROGRAMS / "logits.pte", "float32")
            runner.send("generate", **GREEDY | {"tokens": "1", "window": 2**31 - 1, "cap": 2**30, "batch_ms": 10**6})
            runner.send("batch")
            runner.receive(60)
        assert stream.finish(60).code == 0


def test_an_oversized_request_ends_it_before_anything_is_allocated(form):
    with unconnected(form) as (stream, connect, key), connect() as client:
        client.sendall(key + REQUEST_HEADER.pack(MAX_REQUEST_BYTES + 1))
        assert "over 16 MiB" in stream.finish(60).stderr


@pytest.mark.parametrize("version", ["1.5.1", pytest.param("1.6.0", marks=pytest.mark.slow)])
def test_arm_x86_and_the_python_worker_give_the_same_tokens_and_bytes(version, tmp_path):
    image = np.random.RandomState(0).standard_normal((1, 3, 16, 16)).astype(np.float32)
    found = []
    for form, cpu in (("python", None), ("builtin", None), ("arm", "cortex-a76"), ("arm", "max,sme=off,sve=off")):
        with launched(form, tmp_path, version, cpu) as process:
            load(process.runner, TINY)
            tokens = generate(process.runner, tokens=joined(KNOWN["prompt"] * 2), cap=64)["tokens"]
            load(process.runner, PROGRAMS / "convolution.pte")
            found.append((tokens, outputs(process.runner, tensor(tmp_path, image))[0].payload))
    assert len(set(found[0][0])) > 5
    assert found[1:] == [found[0]] * 3
