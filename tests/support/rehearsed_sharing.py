"""A plan with `share_quality`, rehearsed on the stand-in phone with a core for each phone."""

import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

from execubench.common.hashing import sha256_file
from execubench.devicefarm.package.libraries import libraries_zip
from execubench.devicefarm.rehearsal.host import find_python
from execubench.devicefarm.rehearsal.server import rehearsal
from execubench.engines.builtin.build import ensure_runner
from execubench.environments import pinned_version
from tests.stand_in.lab import open_lab
from tests.stand_in.phone import STATE, attached_phone
from tests.support import TINY, Cli, summary_of
from tests.support.other_models import with_other_weights

SOURCE, ALIKE, FAULTY = "pixel-10", "galaxy-a56", "galaxy-tab-s11"
CORES = {SOURCE: "cortex-a76", ALIKE: "cortex-a53", FAULTY: "cortex-a76"}
# The runner's self-test uses the same file under its own name, and must stay sound.
MODEL = "quantized.pte"


def main():
    libraries_zip(find_python() is None, simulators=False)
    for architecture in ("x86_64", "aarch64"):
        ensure_runner(pinned_version(None), architecture)
    with (
        tempfile.TemporaryDirectory() as name,
        open_lab(Path(name)) as lab,
        lab.entered(),
        attached_phone(lab) as phone,
        rehearsal("adb", [], Path(name, "execubench-store")) as (site, service),
    ):

        def play(task, execute=service.lane._executor):
            (own,) = (each for each in CORES if each in task.spec)
            phone.set("cpu", CORES[own])
            with zipfile.ZipFile(task.package) as package:
                is_first_round = b'"fingerprint"' in package.read(next(n for n in package.namelist() if "orders/" in n))
            shutil.rmtree(overlay := phone.root / STATE / "overlay", ignore_errors=True)
            if own == FAULTY and not is_first_round:
                wrong = overlay / f"data/local/tmp/execubench/files/{sha256_file(TINY)[:16]}/{MODEL}"
                wrong.parent.mkdir(parents=True)
                wrong.write_bytes(with_other_weights(TINY.read_bytes()))
            return execute(task)

        service.lane._executor = play
        cli = Cli(Path(name))
        cli.env |= site.as_environment()
        shutil.copytree(TINY.parent, cli.folder / "own")
        (cli.folder / "own" / TINY.name).rename(cli.folder / "own" / MODEL)
        plan = {
            "models": f"own/{MODEL}",
            "devices": ["host", *(f"farm:{each}" for each in CORES)],
            "workloads": [{"name": "smoke", "rows": 6}],
            "protocol": {"warmups": 0},
            "share_quality": True,
            "max_device_minutes": 100,
        }
        (cli.folder / "plan.yaml").write_text(json.dumps(plan))
        done = cli("run", "plan.yaml", "--json", forked=False)
        outcome = json.loads(done.stdout)
        print(cli("report", "latest", forked=False).stdout)
        cli("verify", outcome["results"], forked=False)
        cells = summary_of(outcome)["cells"]

    def of(workload, key):
        own = (cell for cell in cells if cell["workload"] == workload)
        return {next(each for each in ("host", *CORES) if each in cell["device"]): cell[key] for cell in own}

    fingerprints = of("fingerprint", "fingerprint")
    print(f"  {of('smoke', 'state')}")
    are_arm_alike = len({fingerprints[each] for each in CORES}) == 1
    is_x86_apart = fingerprints["host"] not in (None, fingerprints[SOURCE])
    expected = {"host": "measured", SOURCE: "measured", ALIKE: "derived", FAULTY: "measured"}
    return are_arm_alike and is_x86_apart and of("smoke", "state") == expected and "failed its audit" in done.stderr


if __name__ == "__main__":
    sys.exit(not main())
