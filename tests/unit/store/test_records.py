import json

import jsonschema
import pytest
from pydantic import ValidationError

from execubench.common.locations import packaged
from execubench.schemas.catalogue import RECORDS, json_schema
from execubench.schemas.job import JobRecord


def example(name):
    return json.loads(packaged("schemas", "examples", f"{name}.json").read_text())


def changed(name, path, value):
    record = place = example(name)
    *parents, last = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in parents:
        place = place[key]
    place[last] = value
    return record


@pytest.mark.parametrize("name", RECORDS)
def test_the_schema_is_current_and_its_example_fits(name):
    schema = json.loads(packaged("schemas", "json", f"{name}.schema.json").read_text())
    assert schema == json_schema(name), "run `make schemas`"
    jsonschema.validate(example(name), schema)
    RECORDS[name].model_validate(example(name))


@pytest.mark.parametrize("name", RECORDS)
def test_a_newer_format_is_refused_in_words(name):
    with pytest.raises(ValidationError, match="Upgrade execubench"):
        RECORDS[name].model_validate(example(name) | {"format_version": 2, "new_field": 1})


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("request", "model_sha256", None),
        ("request", "runtime", None),
        ("request", "protocol_sha256", None),
        ("request", "model_sha256", "abc"),
        ("request", "decode_tps", -1),
        ("request", "decode_tps", float("inf")),
        ("request", "ttft_ms", float("nan")),
        ("request", "ended_ns", 0),
        ("request", "cached_tokens", 10_000),
        ("request", "sampled_tokens", 10_000),
        ("request", "status", "error"),
        ("sample", "rss_kib", 0),
        ("sample", "anon_kib", 10**12),
        ("sample", "hwm_kib", 1),
        ("sample", "skin_c", -2557),
        ("sample", "thermal_status", 7),
        ("job", "rows_finished", 1),
        ("job", "ended", None),
        ("job", "state", "failed"),
        ("job", "job_id", "../elsewhere"),
        ("device", "unit", "R5CT1234567"),
        ("device", "facts.architecture.value", None),
        ("device", "facts.architecture.provenance", "published"),
        ("manifest", "files.0.path", "../outside"),
        ("manifest", "files.0.bytes", -1),
        ("summary", "cells.0.metrics.accuracy.value", 1.5),
        ("summary", "cells.0.metrics.accuracy.value", None),
        ("summary", "cells.0.metrics.accuracy.interval.low", 2),
        ("summary", "cells.0.state", "partial"),
    ],
)
def test_impossible_values_are_refused(name, path, value):
    with pytest.raises(ValidationError):
        RECORDS[name].model_validate(changed(name, path, value))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model.sha256", "0" * 64),
        ("model.tokenizer_sha256", "0" * 64),
        ("model.chat_template_sha256", None),
        ("runtime.executorch", "1.6.0"),
        ("runtime.torch", "2.15.0"),
        ("runtime.engine_sha256", "0" * 64),
        ("runtime.threads", 7),
        ("device_id", "another"),
        ("protocol.cooldown", "once"),
        ("workloads.0.buckets.0.method_sha256", "0" * 64),
        ("workloads.0.rows.0.id", "another"),
        ("replicate", 2),
    ],
)
def test_the_cache_key_holds(path, value):
    spec = JobRecord.model_validate(changed("job", f"spec.{path}", value)).spec
    assert spec.cache_key() != example("job")["cache_key"]


@pytest.mark.parametrize("name", ["request", "sample"])
def test_a_line_can_be_read_back_although_its_nulls_are_left_out(name):
    schema = json_schema(name)
    for model in [schema, *schema["$defs"].values()]:
        required = [model["properties"][key] for key in model.get("required", [])]
        assert [field for field in required if {"type": "null"} in field.get("anyOf", [])] == []


def test_stored_hashes_keep_their_meaning():
    stored = JobRecord.model_validate(example("job"))
    assert stored.spec.cache_key() == stored.cache_key
    assert stored.spec.protocol_sha256 == example("request")["protocol_sha256"]
