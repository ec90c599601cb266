"""The operations of Device Farm that execubench uses, with the checks that it makes and boto3 does not.

A rehearsal's runs take turns on its one device.
"""

import json
import queue
import re
import secrets
import shutil
import threading
import time
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import botocore.session
import yaml
from botocore import xform_name

from execubench.devicefarm.aws.api import Json
from execubench.devicefarm.aws.site import REGION
from execubench.devicefarm.aws.uploads import APP, PACKAGE, SPEC, SUFFIXES
from execubench.devicefarm.budget.cost import MAX_MINUTES, MIN_MINUTES
from execubench.devicefarm.rehearsal.host import PHASES, Executor, HostJob
from execubench.devices.phones import FarmPhone
from execubench.errors import in_words

T = TypeVar("T")

# Small, so that paging is always rehearsed.
PAGE = 5
UPLOADS_KEPT_S = 30 * 24 * 3600
ACCOUNT = "0" * 12

INSIDE = "Host_Machine_Files/$DEVICEFARM_LOG_DIR"
STOP_TIMEOUT_S = 60

TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "map": (dict,),
    "list": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
}


@dataclass
class Run:
    """It has one job, or none if no device matched."""

    arn: str
    request: Json
    device: Json | None
    task: HostJob
    created: float = field(default_factory=time.time)
    status: str = "PENDING_CONCURRENCY"
    result: str = "PENDING"
    message: str = ""
    minutes: float = 0

    @property
    def archive(self) -> Path:
        return self.task.folder.with_suffix(".zip")

    @property
    def job_arn(self) -> str:
        return f"{self.arn.replace(':run:', ':job:')}/00000"

    def as_run(self) -> Json:
        about = {"arn": self.arn, "name": self.request.get("name", ""), "platform": "ANDROID_APP"}
        return self._state() | about | {"totalJobs": int(bool(self.device))}

    def as_job(self) -> Json:
        return self._state() | {"arn": self.job_arn, "device": self.device}

    def _state(self) -> Json:
        state = {"created": self.created, "status": self.status, "result": self.result, "message": self.message}
        if state["status"] != "COMPLETED":
            return state
        billed = self.request.get("configuration", {}).get("billingMethod", "METERED").lower()
        return state | {
            "deviceMinutes": {"metered": 0, "unmetered": 0, billed: self.minutes, "total": self.minutes + 0.3}
        }


class Lane:
    def __init__(self, executor: Executor) -> None:
        self.runs: dict[str, Run] = {}
        self._executor = executor
        self._waiting = queue.SimpleQueue[Run | None]()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, run: Run) -> None:
        self.runs[run.arn] = run
        if run.device:
            self._waiting.put(run)
        else:
            run.result = "SKIPPED"
            run.message = "No device matched."
            run.status = "COMPLETED"

    def stop(self, run: Run) -> None:
        with self._lock:
            run.task.stop.set()
            if run.status == "PENDING_CONCURRENCY":
                run.result = "STOPPED"
                run.status = "COMPLETED"
            elif run.status == "RUNNING":
                run.status = "STOPPING"

    def close(self) -> None:
        for run in list(self.runs.values()):
            self.stop(run)
        self._waiting.put(None)
        self._thread.join(STOP_TIMEOUT_S)

    def _work(self) -> None:
        while run := self._waiting.get():
            with self._lock:
                if run.status == "COMPLETED":
                    continue
                run.status = "RUNNING"
            started = time.monotonic()
            try:
                result = self._execute(run)
            except Exception as error:  # noqa: BLE001
                result = "ERRORED"
                run.message = in_words(error)
            with self._lock:
                run.minutes = max(round((time.monotonic() - started) / 60, 2), 0.01)
                run.result = result
                run.status = "COMPLETED"

    def _execute(self, run: Run) -> str:
        run.task.log_dir.mkdir(parents=True)
        try:
            result = self._executor(run.task)
            with zipfile.ZipFile(run.archive, "w", zipfile.ZIP_DEFLATED) as archive:
                for file in sorted(run.task.log_dir.rglob("*")):
                    archive.write(file, f"{INSIDE}/{file.relative_to(run.task.log_dir)}")
            return result
        finally:
            shutil.rmtree(run.task.folder)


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
        for arn, upload in list(self.uploads.items()):
            if time.time() - upload["created"] > UPLOADS_KEPT_S:
                self.uploads.pop(arn, None)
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


@cache
def service_model() -> Any:
    return botocore.session.get_session().get_service_model("devicefarm")


def shape_problems(value: Any, shape: Any, path: str) -> Iterator[str]:
    """Check a request's types, required members, enums, patterns and limits, by botocore's model."""
    if type(value) not in TYPES.get(shape.type_name, (int, float)):
        yield f"{path} is no {shape.type_name}"
        return
    rules = shape.metadata
    size = len(value) if isinstance(value, str | list) else value
    if isinstance(size, int | float) and not rules.get("min", size) <= size <= rules.get("max", size):
        yield f"{path} is out of range"
    if isinstance(value, str) and (
        value not in rules.get("enum", [value]) or not re.search(rules.get("pattern", ""), value)
    ):
        yield f"{path} has a value that is not allowed"
    if shape.type_name == "list":
        yield from (problem for each in value for problem in shape_problems(each, shape.member, f"{path}[]"))
    if shape.type_name == "structure":
        yield from (f"{path}.{name} is missing" for name in shape.required_members if name not in value)
        for name, each in value.items():
            member = shape.members.get(name)
            yield from shape_problems(each, member, f"{path}.{name}") if member else [f"{path}.{name} is unknown"]


def upload_problem(file: Path, kind: str) -> str | None:
    try:
        if kind not in (APP, PACKAGE):
            return _spec_problem(file.read_text(encoding="utf-8"))
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
            if kind == APP:
                return None if "AndroidManifest.xml" in names else "ANDROID_APP_AAPT_DEBUG_BADGING_FAILED"
            if "requirements.txt" not in names or b"pytest" not in archive.read("requirements.txt"):
                return "APPIUM_PYTHON_TEST_PACKAGE_REQUIREMENTS_TXT_FILE_MISSING"
    except (zipfile.BadZipFile, ValueError, yaml.YAMLError):
        return f"{kind}_UNREADABLE"
    has_test = any(re.fullmatch(r"tests/(test_.*|.*_test)\.py", name) for name in names)
    return None if has_test else "APPIUM_PYTHON_TEST_PACKAGE_INVALID_TEST_FILE_NAME"


def _spec_problem(text: str) -> str | None:
    spec = yaml.safe_load(text)
    sound = isinstance(spec, dict) and spec.get("version") == 0.1 and "android_test_host" in spec and "\t" not in text
    return None if sound and set(spec.get("phases", ())) <= set(PHASES) else "TEST_SPEC_INVALID_YAML_FILE"
