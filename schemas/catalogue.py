"""Every stored record, by the name of its JSON Schema and of its example."""

from typing import Any

from execubench.schemas.base import Record
from execubench.schemas.comparison import ComparisonResults
from execubench.schemas.device import DeviceRecord
from execubench.schemas.export_report import ExportReport
from execubench.schemas.farm import Delivery, Ledger, PullReport
from execubench.schemas.grid import Grid
from execubench.schemas.inventory import Inventory
from execubench.schemas.job import JobRecord
from execubench.schemas.manifest import Manifest, Publication
from execubench.schemas.pairs import ComparisonRecord
from execubench.schemas.plan import Plan
from execubench.schemas.profile import ProfileRecord
from execubench.schemas.request import RequestRecord
from execubench.schemas.sample import EnergyReading, SampleRecord
from execubench.schemas.summary import Summary

RECORDS: dict[str, type[Record]] = {
    "comparison": ComparisonRecord,
    "comparison-results": ComparisonResults,
    "delivery": Delivery,
    "device": DeviceRecord,
    "energy": EnergyReading,
    "export-report": ExportReport,
    "grid": Grid,
    "inventory": Inventory,
    "job": JobRecord,
    "ledger": Ledger,
    "manifest": Manifest,
    "plan": Plan,
    "profile": ProfileRecord,
    "publication": Publication,
    "pull-report": PullReport,
    "request": RequestRecord,
    "sample": SampleRecord,
    "summary": Summary,
}


def json_schema(name: str) -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **RECORDS[name].model_json_schema()}
