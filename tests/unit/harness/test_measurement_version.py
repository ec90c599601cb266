"""A job's key has the measurement version in place of the source. So what is sent and recorded can't change alone."""

import pytest

from execubench.common.hashing import sha256_text
from execubench.schemas.protocol import MEASUREMENT_VERSION
from execubench.workloads.registry import USER_FILE, WORKLOADS
from tests.support.measurement import CASES, TRANSCRIPTS, transcript

# The start of each transcript's sha256, by measurement version. No script writes this. Add a version, or a new case
# to the newest. Never change a hash: stored jobs that were measured otherwise would answer for today's.
DIGESTS = {
    1: {
        "speed": "7fb9eb505233",
        "speed-sustained": "56637c0168c5",
        "speed-profiled": "3b386617ba94",
        "smoke": "3d35cb7802f9",
        "smoke-cache-off": "7229ff32fb7a",
        "multi-if": "4fcc8f16a6ae",
        "ifeval": "7341801b63f8",
        "long-context": "14257ee50e51",
        "gsm8k": "171eb23bdfd6",
        "file": "29a5ef20d7fd",
        "bfcl": "ea1e32020aa0",
        "retrievalqa": "00972ab1989a",
        "contract": "9103a630a537",
        "fidelity": "58d32b864c86",
        "fingerprint": "7538fa9a3e69",
        "tensor": "876d7f6ddf2f",
        "classify": "5ab36e9755d0",
        "tensor-fidelity": "f0bec4d84cce",
        "transcribe": "59c9ab0d2322",
        "llama_main": "a44044dab0dc",
        "executor_runner": "e380b62651c1",
        "comparison-in-turns": "f764bb583762",
        "comparison-of-launches": "2c29f3719cd6",
    },
}
ADVICE = "What the harness sends or records has changed. Raise MEASUREMENT_VERSION, as docs/contributing.md says."


@pytest.mark.parametrize("name", CASES)
def test_what_is_sent_and_recorded_is_that_of_the_declared_version(name, tmp_path):
    found = transcript(CASES[name], tmp_path)
    assert found.splitlines() == (TRANSCRIPTS / f"{name}.txt").read_text("utf-8").splitlines(), ADVICE
    assert sha256_text(found)[:12] == DIGESTS[MEASUREMENT_VERSION][name], ADVICE


def test_every_workload_has_a_case_and_no_case_was_dropped():
    assert {case.workload for case in CASES.values()} == {*WORKLOADS, USER_FILE}
    assert max(DIGESTS) == MEASUREMENT_VERSION
    assert DIGESTS[MEASUREMENT_VERSION].keys() == CASES.keys()
