"""The operations of Device Farm that execubench uses."""

import json
import secrets
import threading
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from botocore import xform_name

from execubench.devicefarm.aws.api import Json
from execubench.devicefarm.aws.site import REGION
from execubench.devicefarm.aws.uploads import APP, PACKAGE, SPEC, SUFFIXES
from execubench.devicefarm.budget.cost import MAX_MINUTES, MIN_MINUTES
from execubench.devicefarm.rehearsal.host import Executor, HostJob
from execubench.devicefarm.rehearsal.runs import Lane, Run
from execubench.devicefarm.rehearsal.validation import service_model, shape_problems, upload_problem
from execubench.devices.farm import FarmPhone

T = TypeVar("T")

# Small, so that paging is always rehearsed.
PAGE = 5
ACCOUNT = "0" * 12


class ServiceError(Exception):
    def __init__(self, code: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class FarmService:
    url = ""
    """Its server's, for presigned addresses."""

    def __init__(self, folder: Path, phones: Sequence[FarmPhone], executor: Executor) -> None:
        self.folder = folder
        self.lane = Lane(executor)
        self._project = uuid.uuid4()
        self.project_arn = self._arn("project")
        self.pool_arn = f"{self._arn('devicepool')}/all"
        self.devices = list(map(_catalogue_entry, phones))
        self.uploads: dict[str, Json] = {}
        self.addresses: dict[str, Path] = {}
        """The files behind presigned addresses."""

    def answer(self, operation: str, request: Json) -> Json:
        if operation not in service_model().operation_names or not hasattr(self, xform_name(operation)):
            raise ServiceError("UnknownOperationException", f"The rehearsal has no {operation}.")
        if problems := list(shape_problems(request, service_model().operation_model(operation).input_shape, operation)):
            raise ServiceError("ValidationException", "; ".join(problems))
        return dict(getattr(self, xform_name(operation))(request))

    def uploaded(self, file: Path) -> None:
        for upload in (each for each in self.uploads.values() if self._file(each["arn"]) == file):
            problem = upload_problem(file, upload["type"])
            failure = {"status": "FAILED", "metadata": json.dumps({"errorCode": problem})}
            upload.update(failure if problem else {"status": "SUCCEEDED"})

    def get_account_settings(self, _request: Json) -> Json:
        return {"accountSettings": {"maxJobTimeoutMinutes": MAX_MINUTES, "unmeteredDevices": {"ANDROID": 1}}}

    def list_devices(self, request: Json) -> Json:
        return _page("devices", self.devices, request)

    def get_device_pool_compatibility(self, request: Json) -> Json:
        _found({self.pool_arn: self.devices}, request["devicePoolArn"])
        return {"compatibleDevices": [{"device": each, "compatible": True} for each in self.devices]}

    def create_upload(self, request: Json) -> Json:
        self._require_project(request["projectArn"])
        if "/" in request["name"] or not request["name"].endswith(f".{SUFFIXES.get(request['type'])}"):
            raise ServiceError("ArgumentException", "The name does not fit the upload's type.")
        arn = f"{self._arn('upload')}/{uuid.uuid4()}"
        about = {key: request[key] for key in ("name", "type")}
        url = self._presigned(self._file(arn))
        self.uploads[arn] = {"arn": arn, **about, "created": time.time(), "status": "INITIALIZED", "url": url}
        return {"upload": self.uploads[arn]}

    def get_upload(self, request: Json) -> Json:
        return {"upload": _found(self.uploads, request["arn"])}

    def list_uploads(self, request: Json) -> Json:
        self._require_project(request["arn"])
        listed = [each for each in list(self.uploads.values()) if request.get("type") in (None, each["type"])]
        return _page("uploads", listed, request)

    def delete_upload(self, request: Json) -> Json:
        del self.uploads[_found(self.uploads, request["arn"])["arn"]]
        return {}

    def schedule_run(self, request: Json) -> Json:
        self._require_project(request["projectArn"])
        test = request["test"]
        minutes = request.get("executionConfiguration", {}).get("jobTimeoutMinutes", MAX_MINUTES)
        needed = {APP: request.get("appArn"), PACKAGE: test.get("testPackageArn"), SPEC: test.get("testSpecArn")}
        for kind, arn in needed.items():
            if ((upload := _found(self.uploads, arn or ""))["type"], upload["status"]) != (kind, "SUCCEEDED"):
                raise ServiceError("ArgumentException", f"The {kind} upload is not ready.")
        if not MIN_MINUTES <= minutes <= MAX_MINUTES or "deviceSelectionConfiguration" not in request:
            raise ServiceError("ArgumentException", "The timeout is out of range, or no device is selected.")
        chosen = [arn for each in request["deviceSelectionConfiguration"]["filters"] for arn in each["values"]]
        device = next((each for each in self.devices if each["arn"] in chosen), None)
        arn = f"{self._arn('run')}/{uuid.uuid4()}"
        spec = self._file(test["testSpecArn"]).read_text(encoding="utf-8")
        task = HostJob(self._file(test["testPackageArn"]), spec, self._file(arn), 60 * minutes, threading.Event())
        self.lane.add(run := Run(arn, request, device, task))
        return {"run": run.as_run()}

    def get_run(self, request: Json) -> Json:
        return {"run": _found(self.lane.runs, request["arn"]).as_run()}

    def list_runs(self, request: Json) -> Json:
        self._require_project(request["arn"])
        return _page("runs", [run.as_run() for run in list(self.lane.runs.values())], request)

    def stop_run(self, request: Json) -> Json:
        self.lane.stop(run := _found(self.lane.runs, request["arn"]))
        return {"run": run.as_run()}

    def delete_run(self, request: Json) -> Json:
        if _found(self.lane.runs, request["arn"]).status != "COMPLETED":
            raise ServiceError("ArgumentException", "A run that is active can't be deleted.")
        del self.lane.runs[request["arn"]]
        return {}

    def list_jobs(self, request: Json) -> Json:
        run = _found(self.lane.runs, request["arn"])
        return {"jobs": [run.as_job()] if run.device else []}

    def list_artifacts(self, request: Json) -> Json:
        run = _found({run.job_arn: run for run in list(self.lane.runs.values())}, request["arn"])
        if request["type"] != "FILE" or run.status != "COMPLETED" or not run.archive.exists():
            return {"artifacts": []}
        about = {"name": "Customer Artifacts", "type": "CUSTOMER_ARTIFACT", "extension": "zip"}
        return {"artifacts": [{**about, "url": self._presigned(run.archive)}]}

    def _arn(self, kind: str) -> str:
        return f"arn:aws:devicefarm:{REGION}:{ACCOUNT}:{kind}:{self._project}"

    def _require_project(self, arn: str) -> None:
        _found({self.project_arn: None}, arn)

    def _file(self, arn: str) -> Path:
        return self.folder / arn.rpartition("/")[2]

    def _presigned(self, file: Path) -> str:
        self.addresses[signature := secrets.token_hex(16)] = file
        return f"{self.url}/files?X-Amz-Signature={signature}"


def _catalogue_entry(phone: FarmPhone) -> Json:
    arn = f"arn:aws:devicefarm:{REGION}::device:{uuid.uuid5(uuid.NAMESPACE_URL, phone.spelling).hex.upper()}"
    about = {"name": phone.name, "modelId": phone.model_id, "os": phone.android}
    return {"arn": arn, **about, "platform": "ANDROID", "fleetType": "PUBLIC", "availability": "AVAILABLE"}


def _found(known: dict[str, T], arn: str) -> T:
    if arn not in known:
        raise ServiceError("NotFoundException", f"There is no {arn}.")
    return known[arn]


def _page(key: str, items: list[Json], request: Json) -> Json:
    start = int(request.get("nextToken", "0"))
    return {
        key: items[start : start + PAGE],
        **({"nextToken": f"{start + PAGE:04}"} if start + PAGE < len(items) else {}),
    }
