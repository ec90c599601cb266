"""Proves that the runner computes correctly on a device, with a tiny LLM and the tokens that it must give."""

import json
from collections.abc import Collection
from dataclasses import replace

from execubench.common.locations import packaged
from execubench.devices.base import Device
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.engines.wire.process import RunnerProcess, StartError
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, RunnerError
from execubench.pte.codes import NOT_FOUND, OPERATOR_MISSING
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program

MODEL = packaged("data", "self_test", "tiny.pte")
EXPECTED = packaged("data", "self_test", "tokens.json")
# The thread pool is tried too, and the answer lies in an earlier chunk of the prompt than the question.
THREADS = 2
CHUNK = 32


def run_self_test(device: Device, process: RunnerProcess, has_own_kernels: bool) -> None:
    """Raise ``StartError`` unless the runner gives the known tokens.

    A runner that ``has_own_kernels`` may have been built without those of the tiny LLM, and is then let through.
    """
    expected = json.loads(EXPECTED.read_text())
    try:
        found = _generate(process, device.stage(MODEL, expected["sha256"]), expected["prompt"], len(expected["reply"]))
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


def _generate(process: RunnerProcess, program: str, prompt: list[int], count: int) -> list[int]:
    process.runner.call("configure", threads=THREADS)
    process.runner.call("load", LOAD_TIMEOUT_S, program=program, method="forward", profile=0)
    metadata = llm_metadata(read_program(MODEL), MODEL.name)
    convention = replace(metadata.convention, chunk=CHUNK)
    decoder = Decoder(process.runner, replace(metadata, convention=convention))
    return [each.token for batch in decoder.generate(prompt, count, Sampling()) for each in batch.sampled]
