"""Finding a local LLM again loads no heavy package and starts no process."""

import os
import subprocess
import sys

from tests.support import ROOT

RESOLVE = """
import sys, psutil
from execubench.models.resolve import plain_pin
from execubench.models.resolve import resolve_model
from execubench.schemas.plan import ModelEntry
assert resolve_model(ModelEntry(model=sys.argv[1]), None).files.chat_template
print(bool(psutil.Process().children()), *{"huggingface_hub", "httpx2", "jinja2", "numpy", "PIL"} & set(sys.modules))
"""


def test_a_model_that_was_seen_before_is_found_cheaply(tmp_path):
    command = [sys.executable, "-c", RESOLVE, ROOT / "tests/fixtures/tiny_llm/tiny.pte"]
    env = {**os.environ, "EXECUBENCH_CACHE": str(tmp_path)}
    said = [subprocess.check_output(command, env=env, text=True, timeout=120).split() for _ in range(2)]
    assert said == [["True"], ["False"]]
