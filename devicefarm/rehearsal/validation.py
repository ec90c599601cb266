"""What Device Farm checks, and boto3 does not."""

import re
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import botocore.session
import yaml

from execubench.devicefarm.aws.uploads import APP, PACKAGE

TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "map": (dict,),
    "list": (list,),
    "string": (str,),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
}
PHASES = ("install", "pre_test", "test", "post_test")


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
