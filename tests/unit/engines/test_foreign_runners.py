"""Runners that can't work, and what the log of one that crashed says."""

import pytest

from execubench.devices.base import Finished
from execubench.engines.runners.binary import describe_crash
from execubench.engines.runners.programs import read_times
from execubench.engines.wire.diagnosis import describe_death
from execubench.errors import ExecubenchError
from tests.support import TINY
from tests.support.local_runs import cells_of


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llama_main", "model_path tokenizer_path prompt seq_len", "needs ExecuTorch 1.2 or later"),
        ("qnn_executor_runner", "model_path", "Qualcomm's own runners. This runner is not supported"),
        ("runner", "tokenizer_path decoder_model_version", "Qualcomm's own runners"),
    ],
)
def test_a_runner_that_can_not_work_is_refused_while_planning(store, tmp_path, name, flags, message):
    (tmp_path / name).write_bytes(b"\x7fELF\0" + flags.replace(" ", "\0").encode())
    with pytest.raises(ExecubenchError, match=message):
        cells_of(store, TINY, ["speed"], runner=str(tmp_path / name))


def test_the_first_error_stays_in_the_message_however_many_follow():
    log = "".join(f"E 00:00:00.1 executorch:a.cpp:1] error number {number}.\n" for number in range(40))
    message = describe_crash("llama_main", Finished(1, "", log), log)
    assert "error number 0." in message
    assert "error number 39." in message


def test_the_logs_of_such_runners(cases):
    logs = {path.stem: path.read_text() for path in (cases / "logs").iterdir()}
    crashes = {name: describe_crash("llama_main", Finished(1, "", log), log) for name, log in logs.items()}
    assert "THE CAUSE" in crashes["qnn-load-failure"]
    assert "needs ExecuTorch 1.2 or later" in crashes["llama-main-before-1.2"]
    with pytest.raises(ExecubenchError, match="This runner is not supported"):
        read_times(logs["qnn-executor-runner"], 0, 10)


@pytest.mark.parametrize(("code", "said"), [(255, "exited with code 255"), (143, "was ended by signal 15")])
def test_an_exit_code_over_128_is_a_signal_only_if_there_is_such_a_signal(code, said):
    assert said in describe_death(code, "").what
    assert said in describe_crash("llama_main", Finished(code, "", ""), "")


def test_a_lost_gpu_is_named_whatever_ends_the_runner():
    for code in (1, 134, 139):
        death = describe_death(code, "E The GPU was lost: vkWaitForFences gave -4\nE libc: An assertion failed")
        assert death.what == "The GPU was lost (in vkWaitForFences)"
