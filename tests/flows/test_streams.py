"""Standard streams that are closed or full."""

from pathlib import Path

import pytest

from tests.support import TINY, skip

pytestmark = pytest.mark.integration


def redirected(cli, redirection):
    cli.prefix = ["sh", "-c", f'exec "$@" {redirection}', "sh"]
    return cli


@pytest.mark.slow
def test_a_run_with_every_stream_closed_measures_and_its_evidence_is_whole(cli):
    redirected(cli, "<&- >&- 2>&-")("run", "--model", TINY, "--workload", "smoke", "--rows", "1")
    cli.prefix = []
    assert cli.json("verify", "latest")["outcome"] == "verified"


def test_a_closed_stdout_changes_no_exit_code(plain_cli):
    assert redirected(plain_cli, ">&-")("inspect", TINY).stderr == ""
    assert "mistyped.pte" in plain_cli("inspect", "mistyped.pte", code=1).stderr


def test_output_that_can_not_be_written_gives_one_line_and_fails(plain_cli):
    if not Path("/dev/full").exists():
        skip("there is no /dev/full")
    said = redirected(plain_cli, "> /dev/full")("inspect", TINY, "--json", code=1).stderr
    assert said == "Error: Can't write the output: No space left on device. Send it elsewhere.\n"
