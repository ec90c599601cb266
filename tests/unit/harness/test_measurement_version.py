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
    2: {
        "speed": "a6a928722371",
        "speed-sustained": "c5f4d08c17a3",
        "speed-profiled": "83becbeb5446",
        "smoke": "1169749d699c",
        "smoke-cache-off": "45a7d3053e50",
        "multi-if": "71526fbbbef9",
        "ifeval": "9d65d15bac45",
        "long-context": "949b15d21b91",
        "gsm8k": "b2bc0c6f5078",
        "file": "c79b8a7bfb4a",
        "bfcl": "eb4819890864",
        "retrievalqa": "e5dc95aa8be7",
        "contract": "d4717c244c7f",
        "fidelity": "f47e837ac06a",
        "fingerprint": "b3d7882e3f1e",
        "tensor": "885150331fd2",
        "classify": "98393d3a1ed1",
        "tensor-fidelity": "58ab9b98c5fd",
        "transcribe": "3d11ed399b77",
        "llama_main": "6d75c5a3f56a",
        "executor_runner": "6a8cdda0ae33",
        "comparison-in-turns": "6c15a59c368c",
        "comparison-of-launches": "4bd5db1e59f9",
    },
    3: {
        "speed": "4a8a5ee9e6ac",
        "speed-sustained": "c80ce83aa71f",
        "speed-profiled": "add50dbc6b46",
        "speed-in-short-turns": "8382670ebf66",
        "smoke": "90682ee316b1",
        "smoke-cache-off": "389740ec6477",
        "multi-if": "da2ffb0e785a",
        "ifeval": "a5e65895d6eb",
        "long-context": "c5a5ec62a303",
        "gsm8k": "91f36d84e573",
        "file": "ebc90b1212f6",
        "bfcl": "53dafe2fbf5f",
        "retrievalqa": "1059e91ccb64",
        "contract": "78c8fb92c899",
        "fidelity": "a3c1d5d2bbb2",
        "fingerprint": "7c1452d7eaa5",
        "tensor": "efc0975c64c2",
        "classify": "c77d841c14f7",
        "tensor-fidelity": "d41dccb069d5",
        "transcribe": "450f32fecd17",
        "llama_main": "ef6dd6c150bc",
        "executor_runner": "48b7d0eeb983",
        "comparison-in-turns": "dcdb7cb8a178",
        "comparison-of-launches": "cb5b8730c391",
    },
    4: {
        "speed": "36fd0e8fd7be",
        "speed-sustained": "a4f4271e2b1b",
        "speed-profiled": "b3a0665184b3",
        "speed-in-short-turns": "d2299e38d7d2",
        "smoke": "f2b21d7c9921",
        "smoke-cache-off": "c7bab7c0d4e5",
        "multi-if": "d396da982774",
        "ifeval": "1c19ec650587",
        "long-context": "edc828f99c1f",
        "gsm8k": "827ba85c742b",
        "file": "c53576137e9f",
        "bfcl": "bcce6f0bcd18",
        "retrievalqa": "3d32ce092825",
        "contract": "d25060c4d907",
        "fidelity": "2613a22fbb66",
        "fingerprint": "6580c8160593",
        "tensor": "f0cbaec4bc8e",
        "sustained": "0d52bc185e26",
        "sustained-tensor": "c74a204f9ffe",
        "classify": "594d4098268a",
        "tensor-fidelity": "d9c23cb78767",
        "transcribe": "1dd695921de9",
        "llama_main": "8fc56eeba471",
        "executor_runner": "d643deba82c0",
        "comparison-in-turns": "069c90a5a053",
        "comparison-of-launches": "8093c194ff66",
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
