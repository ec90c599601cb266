"""Scans of a loopback Hub, through the real client's session."""

import codecs
import hashlib
import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from execubench.errors import EvidenceError, ExecubenchError, UnavailableError
from execubench.hub import client as hub_client
from execubench.models.inventory.pins import inventory_path, pin_named, read_inventory
from execubench.models.inventory.repository import FolderIndex, PublishedReport, parse_document
from execubench.models.inventory.scan import ScanRefusedError, previous_inventory, save_survey, survey_organisation
from execubench.report.scan import scan_markdown
from execubench.schemas.inventory import Inventory
from tests.support.loopback_hub import SOURCE_COMMIT, LoopbackHub, export_files

REPO = "lab/Tiny"
PTE = "xnnpack/Tiny-8da4w-2k.pte"
REPORT = "xnnpack/export-report-2k.json"
INDEX = "xnnpack/config.json"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    with LoopbackHub() as hub:
        hub.waits = []
        monkeypatch.setattr(hub_client, "time", SimpleNamespace(sleep=hub.waits.append))
        yield hub


@pytest.fixture
def path(tmp_path):
    return tmp_path / "inventory/lab.json"


@pytest.fixture
def scan(hub, path):
    def run(allow_removed=False, **options):
        hub.requests.clear()
        return save_survey(survey_organisation("lab", previous_inventory(path), **options), path, allow_removed)

    return run


@pytest.fixture
def refused(hub, scan, path):
    """Scans over a good inventory, which must stay as it is. Gives the error's text."""
    hub.publish(REPO, export_files())
    hub.publish("lab/Zed", export_files("Zed"))
    assert scan().written
    before = path.read_bytes()

    def run(code=2, **options):
        outcome = scan(allow_removed=code == 2, **options)
        error = ScanRefusedError(outcome)
        assert outcome.written is False
        assert error.exit_code == code
        assert path.read_bytes() == before
        return str(error)

    return run


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def names(outcome, kind):
    return [change.pin.name for change in outcome.of(kind)]


def edited(path, change, files=None):
    files = files or export_files()
    document = json.loads(files[path])
    change(document)
    return files | {path: json.dumps(document).encode()}


def without(*paths):
    return {path: data for path, data in export_files().items() if path not in paths}


def test_each_export_is_pinned_from_its_own_report_and_no_weights_are_fetched(hub, scan, path):
    files = export_files(windows=(2048, 8192), versions={2048: "1.4.0", 8192: "1.6.0"})
    commit = hub.publish(REPO, files)
    assert names(scan(), "added") == ["Tiny-8da4w-2k", "Tiny-8da4w-8k"]
    small, wide = read_inventory(path).files
    assert small.executorch == "1.4.0"
    assert wide.executorch == "1.6.0"
    assert small.repo == REPO
    assert small.revision == commit
    assert small.file == PTE
    assert small.window == 2048
    assert small.sha256 == sha256(files[PTE])
    assert small.bytes == len(files[PTE])
    assert small.tokenizer_sha256 == sha256(b"{}")
    assert small.source_model == "maker/Tiny"
    assert small.source_revision == SOURCE_COMMIT
    assert small.verified
    assert small.recipe.qmode == "8da4w"
    assert small.recipe.group_size == 32
    assert small.recipe.int4_codes is None
    fetched = [asked.rsplit("/", 1)[1] for _, asked in hub.requests if "/resolve/" in asked]
    assert sorted(fetched) == ["config.json", "export-report-2k.json", "export-report-8k.json", "tokenizer.json"]


def test_a_tokenizer_in_lfs_is_not_fetched(hub, scan):
    hub.lfs_suffixes += ("tokenizer.json",)
    hub.publish(REPO, export_files(tokenizer=b"large"))
    assert scan().changes[0].pin.tokenizer_sha256 == sha256(b"large")
    assert not [asked for _, asked in hub.requests if asked.endswith("tokenizer.json")]


def test_every_backend_is_listed_under_a_name_of_its_own(hub, scan):
    folders = ["xnnpack", "vulkan", "qnn/sm8650", "qnn/sm8750", "mtk/mt6991"]
    hub.publish(REPO, {path: data for folder in folders for path, data in export_files(folder=folder).items()})
    pins = {change.pin.name: change.pin for change in scan().changes}
    assert {name: pin.backend for name, pin in pins.items()} == {
        "Tiny-8da4w-2k": "xnnpack",
        "Tiny-vulkan-2k": "vulkan",
        "Tiny-qnn-2k-sm8650": "qnn",
        "Tiny-qnn-2k-sm8750": "qnn",
        "Tiny-mtk-2k-mt6991": "mtk",
    }
    parts = [part.file.split("-", 1)[1] for part in pins["Tiny-mtk-2k-mt6991"].all_parts]
    assert parts == ["mtk-2k-chunk1of2.pte", "mtk-2k-chunk2of2.pte", "embedding-fp32.bin"]


def test_all_pages_are_read_and_unchanged_repositories_cost_nothing_more(hub, scan):
    hub.page_size = 2
    for name in "ABCD":
        hub.publish(f"lab/{name}", export_files(name))
    hub.publish("lab/no-exports", {"config.json": b"not read"})
    hub.publish("other/E", export_files("E"))
    assert len(scan().of("added")) == 4
    assert len(scan().of("unchanged")) == 4
    assert hub.requests == [("GET", "/api/models")] * 3
    assert len(scan(fresh=True).of("unchanged")) == 4
    assert len(hub.requests) > 3


def test_the_difference_tells_new_bytes_from_a_new_revision(hub, scan):
    hub.publish(REPO, export_files(windows=(2048, 4096, 8192)))
    hub.publish("lab/Words", export_files("Words"))
    scan()
    hub.publish(REPO, export_files(windows=(2048, 4096, 16384), versions={4096: "1.6.0"}))
    hub.publish("lab/Words", export_files("Words", tokenizer=b"another"))
    outcome = scan(allow_removed=True)
    assert [names(outcome, kind) for kind in ("added", "replaced", "removed", "repinned")] == [
        ["Tiny-8da4w-16k"],
        ["Tiny-8da4w-4k", "Words-8da4w-2k"],
        ["Tiny-8da4w-8k"],
        ["Tiny-8da4w-2k"],
    ]
    assert r"executorch 1.5.1 -\> 1.6.0" in scan_markdown(outcome)


def test_a_removal_needs_consent(hub, scan, refused, path):
    hub.delete("lab/Zed")
    assert "would remove Zed-8da4w-2k. Pass --allow-removed" in refused(code=3)
    assert scan(allow_removed=True).written
    assert [pin.name for pin in read_inventory(path).files] == ["Tiny-8da4w-2k"]


def test_an_empty_scan_removes_nothing_even_with_consent(hub, refused):
    hub.delete(REPO)
    hub.delete("lab/Zed")
    assert "lab has no export" in refused()


def test_a_short_listing_removes_nothing(hub, refused):
    hub.before_request = lambda *_: hub.fail_next(1, 200, {"Link": ""}, b"[]") if len(hub.requests) == 1 else None
    assert "leaves out lab/Tiny, which still exists" in refused()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (export_files() | {PTE: export_files()[PTE].upper()}, f"{PTE} has sha256"),
        (export_files() | {PTE: b"short"}, f"{PTE} has 5 bytes on the Hub"),
        (export_files() | {REPORT: b'{"backend": "xnn'}, f"{REPORT} is not JSON"),
        (export_files() | {REPORT: b"[" * 200_000}, f"{REPORT} is not JSON"),
        (export_files() | {REPORT: b" " * (8 * 2**20 + 1)}, "over the limit of 8 MiB"),
        (export_files() | {INDEX: b"<html>"}, f"{INDEX} is not JSON"),
        (export_files() | {"xnnpack/export-report-copy.json": export_files()[REPORT]}, "by 2 export reports"),
        (without(PTE), f"{PTE} is not in the repository"),
        (without(REPORT), "which no readable export report describes"),
        (without("tokenizer.json"), "tokenizer.json is not in the repository"),
        (edited(REPORT, lambda report: report.pop("window")), f"{REPORT}: window: Field required"),
        (edited(REPORT, lambda report: report["window"].update(context=4096)), "against its name"),
        (edited(REPORT, lambda report: report["metadata"].update(get_max_context_len=128)), "own metadata 128"),
        (edited(INDEX, lambda index: index["variants"][0].update(sha256="0" * 64)), "the sha256 0000"),
        (edited(INDEX, lambda index: index["variants"][0].update(size_bytes=1)), "1 bytes, and the export report"),
        (edited(INDEX, lambda index: index["variants"][0].update(context=512)), "a window of 512"),
        (
            edited("mtk/a/export-report-2k.json", lambda report: report["files"].pop(1), export_files(folder="mtk/a")),
            "1 of the 2 chunks",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_contradiction_is_named_and_nothing_is_written(hub, refused, files, said):
    hub.publish(REPO, files)
    text = refused()
    assert said in text
    assert f"- {REPO}: " in text


def test_a_wrong_or_absent_lfs_hash_is_refused(hub, refused):
    hub.lfs_hashes[PTE] = "f" * 64
    assert f"has sha256 {'f' * 64} on the Hub" in refused(fresh=True)
    hub.lfs_suffixes = ()
    assert "not in LFS" in refused(fresh=True)
    assert not [asked for _, asked in hub.requests if asked.endswith(".pte")]


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.replace(sha256(export_files()[PTE]).encode(), sha256(export_files()[PTE]).upper().encode()),
        lambda data: data.replace(b'"converter"', b'"int4_codes": {"a new": "form"}, "converter"'),
    ],
)
def test_reports_as_they_are_really_saved_give_the_same_pin(hub, scan, saved):
    files = export_files()
    hub.publish(REPO, files)
    clean = scan().changes[0].pin
    commit = hub.publish(REPO, files | {name: saved(files[name]) for name in (REPORT, INDEX)})
    assert scan().changes[0].pin == clean.model_copy(update={"revision": commit})


def test_a_file_without_a_report_is_named_and_not_pinned(hub, scan):
    hub.publish(REPO, export_files() | {"old/<b>|x.pte": b"left over"})
    for outcome in (scan(), scan()):
        assert outcome.written
        assert len(outcome.changes) == 1
        assert outcome.unreported == [f"{REPO}/old/<b>|x.pte"]
    assert r"\<b\>\|x.pte" in scan_markdown(outcome)


def test_a_push_in_mid_scan_mixes_nothing(hub, scan):
    first = hub.publish(REPO, export_files())
    hub.before_request = lambda _, asked: "/resolve/" in asked and hub.publish(REPO, export_files(program=b"new"))
    pin = scan().changes[0].pin
    assert pin.revision == first
    assert pin.sha256 == sha256(export_files()[PTE])
    assert scan().of("replaced")[0].pin.sha256 == sha256(b"new")


def test_a_repository_that_vanishes_in_mid_scan_makes_it_partial(hub, refused):
    hub.before_request = lambda _, asked: asked.endswith(REPORT) and hub.refuse(REPO, 404)
    assert f"{REPO}: The Hub has no hf://{REPO}@" in refused(fresh=True)


def test_a_gated_repository_makes_the_scan_partial_unless_it_is_skipped(hub, scan, refused):
    hub.publish(REPO, export_files(program=b"new"))
    hub.refuse(REPO)
    assert "(HTTP 403)" in refused()
    assert hub.waits == []
    assert names(scan(skip=["tiny"]), "unchanged") == ["Tiny-8da4w-2k", "Zed-8da4w-2k"]
    with pytest.raises(ExecubenchError, match="Did you mean 'lab/Tiny'"):
        scan(skip=["lab/Tony"])


@pytest.mark.parametrize(
    ("status", "headers", "wait_s"),
    [
        (429, {"Retry-After": "17"}, 17),
        (429, {"RateLimit": '"api";r=0;t=55'}, 56),
        (429, {"Retry-After": "soon"}, 1),
        (503, {"RateLimit": '"api";r=499;t=55'}, 1),
    ],
)
def test_the_scan_waits_as_long_as_it_is_asked(hub, scan, status, headers, wait_s):
    hub.publish(REPO, export_files())
    hub.before_request = lambda *_: len(hub.requests) % 2 and hub.fail_next(1, status, headers)
    assert scan().written
    assert hub.waits == [wait_s] * 5


def test_retry_after_may_be_a_date(hub, scan):
    hub.publish(REPO, export_files())
    hub.fail_next(1, 429, {"Retry-After": format_datetime(datetime.now(UTC) + timedelta(seconds=300), usegmt=True)})
    assert scan().written
    assert 200 < hub.waits[0] <= 300


@pytest.mark.parametrize(
    ("failure", "said", "waits"),
    [((429, {"Retry-After": "86400"}), "a wait of 86400 s", []), ((500, {}), "HTTP 500", [1, 2, 4])],
)
def test_a_hub_that_stays_busy_is_left_in_peace(hub, refused, failure, said, waits):
    hub.before_request = lambda _, asked: REPO in asked and hub.fail_next(1, *failure)
    assert said in refused(fresh=True)
    assert hub.waits == waits
    assert not [asked for _, asked in hub.requests if "Zed" in asked]


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((502,), "HTTP 502"),
        ((403,), "broke off at page 2"),
        ((200, {}, b"<html>Sign in to this network"), "is not a Hub's"),
        ((200, {"Link": '</api/models?cursor=1>; rel="next"'}, b"[]"), "does not end"),
    ],
)
def test_a_listing_that_breaks_is_partial(hub, refused, answer, said):
    hub.page_size = 1
    hub.before_request = lambda *_: len(hub.requests) > 1 and hub.fail_next(1, *answer)
    assert said in refused()


def test_the_token_is_not_sent_where_a_link_points(hub, scan, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_standin")
    with LoopbackHub() as elsewhere, LoopbackHub() as mirror:
        mirror.publish(REPO, export_files())
        mirror.fail_next(1, 200, {"Link": f'<{elsewhere.url}/api/models?author=lab>; rel="next"'}, b"[]")
        assert scan().written
    assert set(mirror.authorizations) == {"Bearer hf_standin"}
    assert elsewhere.requests == []


def test_a_download_with_other_bytes_is_not_hashed(hub, refused):
    hub.before_request = lambda _, asked: asked.endswith("tokenizer.json") and hub.fail_next(1, 200, {}, b"[]")
    assert "did not arrive as the Hub lists it" in refused(fresh=True)


def test_no_way_to_the_hub_is_a_plain_failure(scan, monkeypatch):
    monkeypatch.setattr(hub_client.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnavailableError, match="can't be reached"):
        scan()


def test_a_file_that_is_no_inventory_is_not_overwritten(hub, scan, path):
    hub.publish(REPO, export_files())
    path.parent.mkdir()
    path.write_text("my notes")
    with pytest.raises(ExecubenchError, match="is not an inventory"):
        scan()
    assert path.read_text() == "my notes"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["sha256", "context", "id"]), inner),
    max_leaves=5,
)


@given(st.sampled_from([(PublishedReport, REPORT), (FolderIndex, INDEX)]), st.data(), JSON)
def test_any_value_in_a_document_is_read_or_refused_in_words(document, data, value):
    kind, name = document
    key = data.draw(st.sampled_from(sorted(kind.model_fields)))
    try:
        assert isinstance(parse_document(kind, edited(name, lambda it: it.update({key: value}))[name], name), kind)
    except EvidenceError as error:
        assert str(error).startswith(f"{name}: {key}")


def test_an_export_under_a_new_name_replaces_the_one_of_its_window(hub, scan):
    hub.publish(REPO, export_files(windows=(2048, 4096)))
    scan()
    hub.publish(REPO, export_files("Tiny-gptq", windows=(2048, 4096, 8192)))
    outcome = scan()
    assert outcome.written
    assert [(each.before.name, each.pin.name) for each in outcome.of("replaced")] == [
        ("Tiny-8da4w-2k", "Tiny-gptq-8da4w-2k"),
        ("Tiny-8da4w-4k", "Tiny-gptq-8da4w-4k"),
    ]
    assert ([each.pin.window for each in outcome.of("added")], outcome.of("removed")) == ([8192], [])


def test_a_scanned_repository_hides_all_its_shipped_pins(hub, scan, tmp_path):
    shipped = pin_named("Qwen2.5-1.5B-Instruct@8k")
    hub.publish(shipped.repo, export_files("Qwen2.5-1.5B-Instruct-gptq", windows=(8192,)))
    organisation = shipped.repo.partition("/")[0]
    save_survey(survey_organisation(organisation, Inventory(files=[])), inventory_path(tmp_path, organisation))
    assert pin_named("Qwen2.5-1.5B-Instruct@8k", tmp_path).name == "Qwen2.5-1.5B-Instruct-gptq-8da4w-8k"
    assert pin_named("Qwen3-0.6B@8k", tmp_path) == pin_named("Qwen3-0.6B@8k")


@pytest.mark.parametrize("fault", ["gated", "contradicts itself", "export is gone"])
def test_one_repository_does_not_stop_the_nightly_scan(hub, store, prefect_here, monkeypatch, caplog, fault):
    from execubench.flows import nightly

    measured = []
    monkeypatch.setattr(nightly, "benchmark", lambda plan, *_: measured.extend(each.model for each in plan.models))
    hub.publish(REPO, export_files(windows=(2048, 4096)))
    hub.publish("lab/Zed", export_files("Zed"))
    nightly.nightly_scan(store.address, "lab", benchmark_new=True)

    changed = export_files(windows=(2048,) if fault == "export is gone" else (2048, 4096))
    hub.publish(REPO, changed | ({PTE: b"other bytes"} if fault == "contradicts itself" else {}))
    hub.refuse(REPO, 403 if fault == "gated" else None)
    hub.publish("lab/Zed", export_files("Zed", versions={2048: "1.6.0"}))
    assert nightly.nightly_scan(store.address, "lab", benchmark_new=True) == measured == ["Zed-8da4w-2k"]
    assert "Left as it was" in caplog.text
    assert pin_named("Tiny-8da4w-4k", store.root)

    caplog.clear()
    assert nightly.nightly_scan(store.address, "lab", benchmark_new=True, skip=["Tiny"]) == []
    assert "Left as it was" not in caplog.text
