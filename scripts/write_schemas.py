"""Write the JSON Schemas and prefect.yaml. With --examples, also take new examples from runs of the test models."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from execubench.common.locations import packaged
from execubench.devicefarm.budget.ledger import LedgerFile
from execubench.flows.serving.deployments import deployments
from execubench.models.export import report_path
from execubench.models.inventory.pins import shipped_inventory
from execubench.plans.load import DEFAULT_PLAN, load_plan
from execubench.schemas.catalogue import RECORDS, json_schema
from execubench.schemas.farm import Delivery, PullReport
from execubench.schemas.manifest import Manifest, Publication, PublishedFile
from execubench.schemas.sample import EnergyReading
from execubench.store.opening import LocalStore
from execubench.store.raw import RawJob
from execubench.store.records import read_record, write_record

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "tests/fixtures/tiny_llm/tiny.pte"
TENSOR = ROOT / "tests/fixtures/pte/1.5.1/shared.pte"


def write_examples(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as store:
        command = [
            "devicefarm",
            "rehearse",
            "--model",
            str(TINY),
            "--workload",
            "smoke",
            "--rows",
            "2",
            "--store",
            store,
            "--json",
        ]
        outcome = json.loads(subprocess.check_output([sys.executable, "-m", "execubench", *command], timeout=900))
        raw = RawJob(Path(outcome["jobs"][0]["raw"]))
        results = Path(outcome["results"])
        folder.mkdir()
        copied = [
            raw.folder / "job.json",
            raw.folder / "manifest.json",
            results / "grid.json",
            results / "summary.json",
        ]
        for path in copied:
            shutil.copy(path, folder)
        shutil.copy(report_path(TINY), folder / "export-report.json")
        command = ["compare", "run", "--a", "threads=1", "--b", "threads=2", "--model", str(TENSOR), "--looks", "4"]
        command += ["--profile", "--executions", "2"]
        subprocess.run([sys.executable, "-m", "execubench", *command, "--store", store], timeout=900, check=False)
        shutil.copy(next(Path(store).glob("comparisons/*/comparison.json")), folder)
        shutil.copy(next(Path(store).glob("comparisons/*/profile-a/profile.json")), folder)
        shutil.copy(next(Path(store).glob("results/*/compare.json")), folder / "comparison-results.json")
        inventory = shipped_inventory()
        pulled = read_record(next(Path(store, "pulls").glob("*.json")), PullReport)
        entry = read_record(results / "manifest.json", Manifest).files[0]
        entry = entry.model_copy(update={"path": f"results/{results.name}/{entry.path}"})
        assert raw.job.device
        records = {
            "device": raw.job.device,
            "energy": EnergyReading(t_ns=500_000_000, counters_uj={"package-0": 81_250_000}),
            "inventory": inventory.model_copy(update={"files": inventory.files[:1]}),
            "delivery": Delivery(
                run=pulled.run,
                manifests={pulled.kept[0]: raw.manifest_sha256},
                not_done={},
                own_seconds=pulled.own_seconds,
            ),
            "ledger": LedgerFile(LocalStore(Path(store)), rehearsal=True).read(),
            "publication": Publication(
                run_id=results.name, files=[PublishedFile(**dict(entry), source=entry.path, source_sha256=entry.sha256)]
            ),
            "pull-report": pulled,
            "plan": load_plan(DEFAULT_PLAN),
            "request": raw.requests[-1],
            "sample": raw.samples[-1],
        }
        for name, record in records.items():
            write_record(folder / f"{name}.json", record)


def main() -> None:
    folder = packaged("schemas", "json")
    folder.mkdir(exist_ok=True)
    for name in RECORDS:
        (folder / f"{name}.schema.json").write_text(json.dumps(json_schema(name), indent=2) + "\n")
    head = "# For `prefect deploy --all`; deployments/README.md says how. Written by `make schemas`.\n"
    project = {"name": "execubench", "pull": [], "deployments": deployments("{{ $EXECUBENCH_STORE }}")}
    (ROOT / "prefect.yaml").write_text(head + yaml.safe_dump(project, sort_keys=False))
    if "--examples" in sys.argv:
        write_examples(packaged("schemas", "examples"))


if __name__ == "__main__":
    main()
