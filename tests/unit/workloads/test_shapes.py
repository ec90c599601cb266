"""A speed request's shape is a field. Only records from before that field get it from their bucket's name."""

import pytest
from pydantic import ValidationError

from execubench.report.figures import cell_label
from execubench.schemas.summary import Cell
from execubench.schemas.workload import Bucket, Shape, WorkloadSpec

CELL = {"id": "c", "model": "m", "device": "host", "executorch": "1.5.1", "workload": "speed", "state": "planned"}
BUCKET = {"name": "p128-d64", "kind": "speed", "max_tokens": 65, "method_sha256": "0" * 64, "not_applicable": "No."}


def test_a_label_follows_the_field():
    cell = Cell(**CELL, bucket="p1-d1", shape=Shape(prompt_tokens=2048, steps=64))
    assert cell_label(cell) == "2,048-token prompt, 64 new tokens"


def test_an_older_record_gets_its_shape():
    assert Cell(**CELL, bucket="p128-d64").shape == Bucket(**BUCKET).shape == Shape(prompt_tokens=128, steps=64)


def test_a_method_with_such_a_name_has_no_shape():
    assert Cell(**CELL | {"workload": "tensor"}, bucket="p128-d64").shape is None
    assert Bucket(**BUCKET | {"kind": "tensor"}).shape is None


def test_a_shape_must_be_that_of_the_name_in_the_key():
    bucket = Bucket(**BUCKET, shape=Shape(prompt_tokens=4096, steps=64))
    with pytest.raises(ValidationError, match="misnamed"):
        WorkloadSpec(name="speed", uses_chat_template=False, buckets=[bucket], rows=[])
