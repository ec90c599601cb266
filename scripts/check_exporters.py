"""Exports tiny models with optimum-executorch, export_llm and Qualcomm's model code, and runs them on both engines.

Each must pass the load check. One that is not quantized must give transformers' greedy tokens. Exports are kept in
build/exporters; --fixtures copies the tests' ones from there. With --media NAME... it exports models that see or hear
to build/media instead.
"""

import json
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from execubench.devices.host import Host
from execubench.engines.base import Platform
from execubench.engines.builtin.engine import Builtin
from execubench.engines.python import PythonWorker
from execubench.engines.server.decoder import Decoder, Sampling, check_calling
from execubench.engines.wire.frames import Field
from execubench.engines.wire.runner import LOAD_TIMEOUT_S, Runner, launch_runner
from execubench.environments import exporters_environment
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program
from execubench.schemas.plan import Plan

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests/fixtures/exporters"
FOLDER = ROOT / "build/exporters"
TIMEOUT_S = 3600
IN_TESTS = (
    "optimum-gemma3-custom",
    "optimum-gemma3-default",
    "optimum-qwen2-default",
    "optimum-llama-8da4w",
    "export_llm-llama-no_cache",
    "export_llm-llama-8da4w",
    "export_llm-qwen3_sliding-custom",
    "export_llm-lfm2-custom",
    "qualcomm-llama-static",
)
NAMES = (
    *(
        f"optimum-{family}-{variant}"
        for family in ("llama", "qwen2", "qwen3", "gemma3")
        for variant in ("default", "custom")
    ),
    *(f"optimum-llama-{variant}" for variant in ("static", "8da4w")),
    *(f"export_llm-{family}-custom" for family in ("llama", "qwen2", "qwen3", "qwen3_sliding", "lfm2")),
    *(f"export_llm-llama-{variant}" for variant in ("plain", "full_logits", "no_cache", "8da4w")),
    "export_llm-qwen3_sliding-plain",
    "qualcomm-llama-static",
)


def export_missing() -> None:
    missing = [name for name in NAMES if not (FOLDER / f"{name}.pte").exists()]
    if not missing:
        return
    environment = exporters_environment()
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run([environment.python, "-I", FIXTURES / "export.py", FOLDER, *missing], check=True, timeout=TIMEOUT_S)


def try_export(runner: Runner, pte: Path, **described: Field) -> tuple[list[bool], float | None]:
    """Return whether each prompt that fits the window gave transformers' reply, and the load check's figure."""
    metadata = llm_metadata(read_program(pte), pte.name)
    runner.call("load", LOAD_TIMEOUT_S, program=str(pte), method=metadata.convention.methods, profile=0, **described)
    decoder = Decoder(runner, metadata)
    cases = json.loads(pte.with_suffix(".json").read_text())
    decoder.learn_cache_rules(cases[-1]["prompt"])
    difference = check_calling(decoder, cases[-1]["prompt"], pte.name)
    agreed = []
    for case in cases:
        if len(case["prompt"]) + len(case["reply"]) <= metadata.window:
            decoder.clear()
            batches = decoder.generate(case["prompt"], len(case["reply"]), Sampling())
            agreed.append([each.token for batch in batches for each in batch.sampled] == case["reply"])
    return agreed, difference


def export_media(names: list[str]) -> bool:
    command = [exporters_environment().python, "-I", ROOT / "tests/fixtures/media/export.py", ROOT / "build/media"]
    return subprocess.run([*map(str, command), *names], check=False, timeout=TIMEOUT_S).returncode == 0


def main() -> bool:
    if "--media" in sys.argv:
        return export_media(sys.argv[sys.argv.index("--media") + 1 :])
    export_missing()
    passed = True
    for engine in (Builtin, PythonWorker):
        opened = engine.open(
            Plan.model_validate({"models": "none", "workloads": "speed"}),
            Platform(sys.platform, platform.machine()),
            None,
        )
        with (
            tempfile.TemporaryDirectory() as logs,
            launch_runner(Host(), opened.launch_command(Host()), Path(logs, "log")) as process,
        ):
            process.runner.call("configure", threads=1)
            for name in NAMES:
                agreed, difference = try_export(process.runner, FOLDER / f"{name}.pte")
                passed &= bool(agreed) and (all(agreed) or name.endswith("8da4w"))
                checked = "does not apply" if difference is None else f"{difference:.1e}"
                print(f"{engine.name:8} {name:34} {sum(agreed)} of {len(agreed)} replies equal; load check {checked}")
    if "--fixtures" in sys.argv:
        for file in (file for name in IN_TESTS for file in FOLDER.glob(f"{name}.*")):
            shutil.copy(file, FIXTURES)
    return passed


if __name__ == "__main__":
    sys.exit(not main())
