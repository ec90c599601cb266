"""A compiled runner's self-test: a tiny LLM must give known tokens on the device, and its GPU known outputs."""

import json
from array import array
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path

from execubench.common.hashing import sha256_file, sha256_json
from execubench.common.locations import packaged
from execubench.devices.base import Device, command
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.engines.tensors import execute, tensor_input
from execubench.engines.wire.diagnosis import StartError
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, RunnerError, RunnerProcess, launch_runner
from execubench.errors import ExecubenchError
from execubench.options import Option
from execubench.pte.codes import NOT_FOUND, OPERATOR_MISSING
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program

MODEL = packaged("data", "self_test", "tiny.pte")
EXPECTED = packaged("data", "self_test", "tokens.json")
# The thread pool is tried too, and the answer lies in an earlier chunk of the prompt than the question.
THREADS = 2
CHUNK = 32

ON_VULKAN = packaged("data", "self_test", "vulkan.pte")
VULKAN_EXECUTIONS = 20
# A GPU may hold float32 with the precision of float16.
VULKAN_TOLERANCE = 0.01

Test = Callable[[RunnerEngine, Device, RunnerProcess, bool], None]


class SelfTestError(ExecubenchError):
    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause


def require_self_test(
    engine: RunnerEngine, device: Device, files: Mapping[Path, str], log: Path, has_own_kernels: bool
) -> None:
    """A runner that ``has_own_kernels`` may lack those of the test's model, and is then let through."""
    if cause := _failure(_llm, engine, device, files, log, has_own_kernels):
        is_builtin = engine.name == "builtin"
        others = _other_engines(device.record.is_phone) if is_builtin else f"Use {Option.ENGINE.set_to('builtin')}."
        subject = "The built-in engine" if is_builtin else f"The engine {engine.name}"
        raise SelfTestError(f"{subject} can't run on the {device.record.model}. {cause} {others}", cause)


def require_gpu_test(
    engine: RunnerEngine, device: Device, files: Mapping[Path, str], log: Path, has_own_kernels: bool
) -> None:
    if cause := _failure(_gpu, engine, device, files, log, has_own_kernels):
        advice = "Use an XNNPACK export, or another library or driver."
        raise SelfTestError(f"Vulkan does not work on the {device.record.model}. {cause} {advice}", cause)


def _failure(
    test: Test, engine: RunnerEngine, device: Device, files: Mapping[Path, str], log: Path, has_own_kernels: bool
) -> str | None:
    """Run a test, unless the runner with these files and variables has passed it on this build of the system."""
    about = sha256_json([test.__name__, dict(engine.environment)])[:8]
    proof = f"{device.folder_for(files)}/.passed-on-{device.record.id}-{about}"
    if device.run(command("test", "-f", proof)).code == 0:
        return None
    try:
        with launch_runner(device, engine.launch_command(device), log) as process:
            test(engine, device, process, has_own_kernels)
    except StartError as error:
        device.run("true")  # Raises if the phone has gone, which is no fault of the engine.
        return str(error)
    device.run(command("touch", proof))
    return None


def _gpu(engine: RunnerEngine, device: Device, process: RunnerProcess, has_own_kernels: bool) -> None:
    given, expected = (ON_VULKAN.with_name(f"vulkan-{name}.bin") for name in ("input", "output"))
    program, image = (device.stage(each, sha256_file(each)) for each in (ON_VULKAN, given))
    tables = read_program(ON_VULKAN)
    try:
        process.runner.call("configure", threads=1, vulkan=1)
        described = engine.load_fields(tables, ["forward"])
        process.runner.call("load", LOAD_TIMEOUT_S, program=program, method="forward", profile=0, **described)
        inputs = [tensor_input(tables.methods["forward"].inputs[0].shape, image)]
        ran = execute(process.runner, inputs, VULKAN_EXECUTIONS, LOAD_TIMEOUT_S, compare=True)
    except RunnerError as error:
        explained = str(process.explained(error, "running its self-test on Vulkan"))
        if not (has_own_kernels and (process.lacks_a_shader or error.code == NOT_FOUND)):
            raise StartError(explained) from None
        return
    pairs = zip(array("f", ran.outputs[0].payload), array("f", expected.read_bytes()), strict=True)
    if wrong := sum(not abs(found - right) <= VULKAN_TOLERANCE for found, right in pairs):
        raise StartError(f"The GPU computes wrongly: {wrong:,} values of its self-test are not PyTorch's.")
    if ran.differing:
        raise StartError(f"The GPU computes wrongly in {ran.differing} of {VULKAN_EXECUTIONS} runs of its self-test.")
    process.write_log("The self-test on Vulkan gave PyTorch's outputs.\n")


def _llm(engine: RunnerEngine, device: Device, process: RunnerProcess, has_own_kernels: bool) -> None:
    expected = json.loads(EXPECTED.read_text())
    program = device.stage(MODEL, expected["sha256"])
    tables = read_program(MODEL)
    metadata = llm_metadata(tables, MODEL.name)
    decoder = Decoder(process.runner, replace(metadata, convention=replace(metadata.convention, chunk=CHUNK)))
    try:
        process.runner.call("configure", threads=THREADS)
        described = engine.load_fields(tables, ["forward"])
        process.runner.call("load", LOAD_TIMEOUT_S, program=program, method="forward", profile=0, **described)
        batches = decoder.generate(expected["prompt"], len(expected["reply"]), Sampling())
        found = [each.token for batch in batches for each in batch.sampled]
    except RunnerError as error:
        excused: Collection[int] = (NOT_FOUND, OPERATOR_MISSING) if has_own_kernels else ()
        if error.code not in excused:
            raise StartError(str(process.explained(error, "running its self-test"))) from None
        process.write_log("The self-test was left out: this runner lacks XNNPACK or the LLM kernels.\n")
        return
    if found != expected["reply"]:
        raise StartError(
            f"The runner computes wrongly: its self-test gave the tokens {found}, not {expected['reply']}."
        )
    process.write_log("The self-test gave the known tokens.\n")


def _other_engines(is_phone: bool) -> str:
    if is_phone:
        app = f"{Option.ENGINE.set_to('execuserve')}, or {Option.APK}"
        return f"Use ExecuServe ({app}), or a build of ExecuTorch made with the NDK ({Option.RUNNER})."
    return f"Use {Option.ENGINE.set_to('python')}, or your own build of ExecuTorch ({Option.RUNNER})."
