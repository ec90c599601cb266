"""The registry, the fit rule and ``execubench devices``."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from execubench.common.files import MIB
from execubench.devices import phones
from execubench.devices.android.probe import MAX_BYTES
from execubench.devices.phones import build_records, find_phones, fit, registry_problems, shipped_phones
from execubench.errors import ExecubenchError
from execubench.report.listings import phones_markdown, write_table
from tests.support import ROOT
from tests.support.phone_dumps import DUMPS, SERIAL, write_dumps

DOC = ROOT / "docs/devices.md"


def devices(folder, *arguments):
    command = [sys.executable, "-m", "execubench", "devices", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120, check=True)


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["Galaxy S25 Ultra", "farm:galaxy-s25-ultra", "Samsung Galaxy S25 Ultra", "s25ultra"], ["SM-S938U1"]),
        ([" FARM: glbw0 ", "pixel_10", "Google Pixel 10"], ["GLBW0"]),
        (["sm-a176u", "SM-A176U1"], ["SM-A176U"]),
        (["Redmi Note 13+", "redmi-note-13-pro-plus"], ["23090RA98G"]),
        (["tier-a", "Tier A"], ["SM-S938U1", "GLBW0", "SM-X730", "SM-A566U1"]),
        (["farm:tier-a+", "TIER_A_PLUS"], ["SM-S948U1", "GUJ0N"]),
    ],
)
def test_names(names, ids):
    assert [[phone.id for phone in find_phones(name)] for name in names] == [ids] * len(names)


@pytest.mark.parametrize(
    ("name", "words"),
    [("pixl 10", "'Pixel 10'"), ("Pixel 10 Pro", "'Pixel 10'"), ("farm:", "Choose from"), (f"adb:{SERIAL}", "'adb'")],
)
def test_an_unknown_name_gets_the_nearest(name, words):
    with pytest.raises(ExecubenchError, match=words) as error:
        find_phones(name)
    assert SERIAL not in str(error.value)


def test_validate_finds_contradictions(monkeypatch):
    assert len(find_phones("all")) == 11
    assert registry_problems() == []
    listing = phones.listing()
    wrong = listing.phones[0].model_copy(update={"mem_total_gib": 14.0, "soc": "AC100"})
    monkeypatch.setattr(phones, "listing", lambda: listing.model_copy(update={"phones": [*listing.phones, wrong]}))
    assert all(words in " ".join(registry_problems()) for words in ("listed twice", "lacks the chip", "size of RAM"))


@pytest.mark.parametrize(
    ("total_mib", "peak_mib", "lower_mib", "verdict", "words"),
    [
        (10_000, 4_700, 100, "fits", "5,000 MiB of"),
        (10_000, 4_701, 100, "tight", "idle phone"),
        (10_000, 6_200, 100, "tight", "memory guards"),
        (10_000, 6_201, 100, "does not fit", "6,500 MiB budget"),
        (16_000, 5_500, 100, "tight", "memory guards"),
        (3_450, 925, 100, "tight", "no more than 897 MiB"),
        (5_400, 2_269, 100, "tight", "idle phone"),
        (10_000, None, 100, "unknown", "at least 400 MiB"),
        (10_000, None, 6_201, "does not fit", "at least 6,501 MiB"),
        (None, 100, 100, "unknown", "no MemTotal"),
    ],
)
def test_fit(total_mib, peak_mib, lower_mib, verdict, words):
    phone = replace(shipped_phones()[0], mem_total_bytes=total_mib and total_mib * MIB)
    found = fit(peak_mib and peak_mib * MIB, lower_mib * MIB, phone)
    assert found.verdict == verdict
    assert words in found.reason


def test_the_doc_holds_the_table(tmp_path):
    assert f"\n\n{devices(tmp_path, 'table').stdout}\n" in DOC.read_text()


def test_out_replaces_only_a_table(tmp_path):
    page = tmp_path / "page.md"
    table = phones_markdown(shipped_phones())
    page.write_text("Notes\n")
    with pytest.raises(ExecubenchError, match="no table"):
        write_table(page, table)
    page.write_text(f"Before\n\n{phones_markdown([])}\nAfter\n")
    write_table(page, table)
    assert page.read_text() == f"Before\n\n{table}\nAfter\n"


def test_build_keeps_records_and_no_serial(tmp_path):
    write_dumps(tmp_path / "dumps/one")
    odd = DUMPS | {"getprop": DUMPS["getprop"].replace("Acme One", "../Two | <b>\x1b")}
    write_dumps(tmp_path / "dumps/two/artifacts/probe", odd)
    store = tmp_path / "execubench-store"
    runs = [["build", "dumps", "dumps/one", "--json"], ["build", "dumps", "--debug"], ["table", "--out", "t.md"]]
    as_json, as_text, _ = outputs = [devices(tmp_path, *arguments) for arguments in runs]
    one, two = json.loads(as_json.stdout)["devices"]
    assert one["facts"]["topology"]["value"] == "1+3+4"
    assert "1+3+4" in as_text.stdout
    assert "\x1b" not in as_text.stdout
    stored = [path.read_text() for path in sorted(store.glob("devices/*"))]
    assert list(map(json.loads, stored)) == [one, two]
    table = (tmp_path / "t.md").read_text()
    assert r"| built | ../Two \| \<b\>\\x1b |" in table
    assert SERIAL not in "".join([table, *stored, *(each.stdout + each.stderr for each in outputs)])
    assert [phone.mem_total_bytes for phone in find_phones(one["id"].upper(), store)] == [7_500_000 * 1024]
    assert [phone.id for phone in find_phones("acme one", store)] == [one["id"]]


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        (lambda name: f"{name.upper()}.TXT", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (lambda name: f"{name}.excerpt.txt", lambda text: text.replace("\n", "\r\r\n").encode()),
        (lambda name: name, lambda text: text.encode("utf-16")),
        (lambda name: f"{name}.log", lambda text: text.encode() + b"[gsm.operator]: [\xff]\n"),
    ],
)
def test_dumps_as_people_save_them(tmp_path, name, encode):
    saved = write_dumps(tmp_path / "saved", {})
    for dump, text in DUMPS.items():
        (saved / name(dump)).write_bytes(encode(text))
    first, second = build_records([write_dumps(tmp_path / "clean"), saved], tmp_path)
    assert first == second


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"notes.txt": "hello"}, "no dumps in"),
        ({"getprop.txt": "adb: no devices/emulators found"}, "say nothing of a phone"),
        ({"cpus.txt": "x" * (MAX_BYTES + 1)}, "over the limit"),
        ({"cpus.txt": "", "cpus.log": ""}, "Keep one"),
    ],
)
def test_a_bad_folder_is_named_and_nothing_is_written(tmp_path, files, words):
    bad = write_dumps(tmp_path / "bad", {})
    for name, text in files.items():
        (bad / name).write_text(text)
    with pytest.raises(ExecubenchError, match=words) as error:
        build_records([write_dumps(tmp_path / "good"), bad], tmp_path / "store")
    assert str(bad) in str(error.value)
    assert not (tmp_path / "store").exists()


def test_replacing_a_record_says_what_changed(tmp_path):
    write_dumps(tmp_path / "a")
    write_dumps(tmp_path / "b", DUMPS | {"meminfo": "MemTotal: 11500000 kB", "battery": "temperature: 400"})
    assert devices(tmp_path, "build", "a", "b").stderr.endswith("differed in: mem_total_kib, marketed_ram_gb\n")


def test_a_damaged_record_is_named_and_leaves_the_registry_usable(tmp_path):
    (tmp_path / "devices").mkdir()
    (tmp_path / "devices/x.json").write_text("{")
    assert find_phones("pixel 9", tmp_path)[0].id == "GUR25"
    with pytest.raises(ExecubenchError, match=r"x\.json.*Delete that file"):
        find_phones("x", tmp_path)
