"""`execubench host` takes a model and a tokenizer as arguments or as flags."""

import pytest
from click.testing import CliRunner

from execubench.cli.host import host
from execubench.errors import ExecubenchError


@pytest.mark.parametrize("twice", [["a.pte", "--model", "b.pte"], ["a.pte", "a.json", "--tokenizer", "b.json"]])
def test_an_argument_and_its_flag_that_differ_are_refused(twice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.json", "b.json"):
        (tmp_path / name).touch()
    with pytest.raises(ExecubenchError, match=f"Both {twice[-3]} and {twice[-2]} {twice[-1]} were given"):
        CliRunner().invoke(host, ["run", *twice], catch_exceptions=False)
