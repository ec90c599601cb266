"""Plans for the stand-in phone, and the check that nothing names it."""

import json

from tests.stand_in.phone import APKS
from tests.support import TINY
from tests.support.phone_dumps import SERIAL

# The tiny model is too quick for the rules that guard a millisecond clock.
PROTOCOL = {"warmups": 1, "min_prefill_ms": 0, "min_decode_ms": 0, "min_decode_steps": 0}
SPEED = {"name": "speed", "prompt_tokens": [32], "steps": [16], "rows": 2}
RELEASED = ("--apk", APKS / "released.apk")
CONTRACT = ("--apk", APKS / "contract.apk", "--runtime", "1.5.1")


def plan(cli, *workloads, model=TINY, **protocol):
    settings = {"models": [str(model)], "devices": "adb", "threads": 1, "workloads": workloads}
    (cli.folder / "plan.yaml").write_text(json.dumps(settings | {"protocol": PROTOCOL | protocol}))
    return "plan.yaml"


def assert_nothing_names_the_phone(cli, phone, *outputs):
    files = [each for top in (cli.store, phone.lab.folder / "prefect") for each in top.rglob("*") if each.is_file()]
    for text in [*(file.read_bytes() for file in files), *(output.encode() for output in outputs)]:
        assert SERIAL.encode() not in text
        assert phone.serial.encode() not in text
        assert b"es-adb-" not in text
