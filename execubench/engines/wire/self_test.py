"""A compiled runner's self-test: a tiny LLM must give known tokens on the device."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from execubench.common.locations import packaged
from execubench.devices.base import Device, command
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.engines.wire.diagnosis import StartError
from execubench.engines.wire.engine import RunnerEngine
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, RunnerError, RunnerProcess, launch_runner
from execubench.errors import ExecubenchError
from execubench.pte.codes import NOT_FOUND, OPERATOR_MISSING
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program

OTHER_ENGINES = {
    True: "Use ExecuServe (--engine execuserve, or --apk), or a build of ExecuTorch made with the NDK (--runner).",
    False: "Use --engine python, or your own build of ExecuTorch (--runner).",
}
"""By whether the device is a phone."""

MODEL = packaged("data", "self_test", "tiny.pte")
EXPECTED = packaged("data", "self_test", "tokens.json")
# The thread pool is tried too, and the answer lies in an earlier chunk of the prompt than the question.
THREADS = 2
CHUNK = 32


def require_self_test(
    engine: RunnerEngine, device: Device, files: Mapping[Path, str], log: Path, has_own_kernels: bool
) -> None:
    """Run the self-test, unless the runner with these files has passed it on this build of the device's system."""
    proof = f"{device.folder_for(files)}/.passed-on-{device.record.id}"
    if device.run(command("test", "-f", proof)).code == 0:
        return
    try:
        with launch_runner(device, engine.launch_command(device), log) as process:
            _run(engine, device, process, has_own_kernels)
    except StartError as error:
        device.run("true")  # Raises if the phone has gone, which is no fault of the engine.
        is_builtin = engine.name == "builtin"
        others = OTHER_ENGINES[device.record.is_phone] if is_builtin else "Use --engine builtin."
        subject = "The built-in engine" if is_builtin else f"The engine {engine.name}"
        raise ExecubenchError(f"{subject} can't run on the {device.record.model}. {error} {others}") from None
    device.run(command("touch", proof))


def _run(engine: RunnerEngine, device: Device, process: RunnerProcess, has_own_kernels: bool) -> None:
    """Raise ``StartError`` unless the runner gives the known tokens.

    A runner that ``has_own_kernels`` may have been built without those of the tiny LLM, and is then let through.
    """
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
