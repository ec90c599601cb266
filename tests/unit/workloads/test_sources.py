import hashlib
import io
import zipfile

import pyarrow
import pyarrow.parquet
import pytest
from huggingface_hub import constants

from execubench.common.transfer import Pace
from execubench.errors import ExecubenchError, TransientError, UnavailableError
from execubench.workloads import sources
from execubench.workloads.sources import UNKNOWN_FILE, SourcePin, find_source
from tests.support.quality import serving

REVISION = "a" * 40
COPY = b'{"question": "One?", "answer": "#### 1"}\n{"question": "Two?", "answer": "#### 2"}\n'
ENGLISH = {"abbrev_types.txt": b"dr\nmr", "collocations.tab": b"a\tb"}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def pinned(monkeypatch):
    """The bytes of a Parquet file that is pinned as `sums`, with COPY as its known alternative."""
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"question": ["One?"], "answer": ["#### 1"]}), file)
    address = {"repo": "own/sums", "revision": REVISION, "path": "test.parquet", "sha256": sha256(file.getvalue())}
    pin = SourcePin(licence="MIT", local=["sums/test.jsonl"], alternatives={sha256(COPY): "the copy"}, **address)
    monkeypatch.setattr(sources, "source_pins", lambda: {"sums": pin})
    return file.getvalue()


def hub_with(body):
    headers = {"X-Repo-Commit": REVISION, "ETag": f'"{sha256(body)}"'}
    wanted = f"/datasets/own/sums/resolve/{REVISION}/test.parquet"
    return serving(lambda path: (200, headers, body) if path == wanted else (404, {}, b""))


def use_hub(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


def local(folder, data, name="sums/test.jsonl"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)
    return folder


def test_the_pinned_file_is_fetched_once(pinned, monkeypatch):
    with hub_with(pinned) as (url, asked):
        use_hub(monkeypatch, url)
        source = find_source("sums", None)
        asked.clear()
        assert find_source("sums", None) == source
        assert not asked
    assert source.identity.origin == f"hf://datasets/own/sums@{REVISION}/test.parquet"
    assert source.records(["question"]) == [{"question": "One?", "answer": "#### 1"}]


def test_other_bytes_from_the_hub_are_refused(pinned, monkeypatch):
    with hub_with(pinned + b"!") as (url, _), pytest.raises(ExecubenchError, match="not the pinned"):
        use_hub(monkeypatch, url)
        find_source("sums", None)


def test_without_the_hub_the_error_says_where_the_file_goes(pinned, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnavailableError, match=r"--data-dir DIR with the file at DIR/sums/test\.jsonl"):
        find_source("sums", tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        COPY,
        b"\xef\xbb\xbf" + COPY,
        COPY.replace(b"\n", b"\r\n"),
        COPY.rstrip(),
        COPY + b"\n",
        COPY.decode().encode("utf-16"),
    ],
    ids=["as it is", "BOM", "CRLF", "no last line end", "blank last line", "UTF-16"],
)
def test_a_known_copy_keeps_its_identity_however_it_was_saved(pinned, tmp_path, data):
    source = find_source("sums", local(tmp_path, data, "Sums/TEST.jsonl"))
    assert source.identity.sha256 == sha256(COPY)
    assert source.identity.origin == "the copy"
    assert [record["question"] for record in source.records(["question"])] == ["One?", "Two?"]


def test_any_other_file_has_an_identity_of_its_own(pinned, tmp_path):
    edited = COPY.replace(b"Two", b"Too")
    identity = find_source("sums", local(tmp_path, edited)).identity
    assert identity.sha256 == sha256(edited)
    assert identity.origin == UNKNOWN_FILE
    assert identity.licence == "unknown"
    assert find_source("sums", local(tmp_path, edited.replace(b"\n", b"\r\n"))).identity == identity


def test_a_missing_field_is_named_with_its_line(pinned, tmp_path):
    with pytest.raises(ExecubenchError, match=r"jsonl:4: 'answer' is missing"):
        find_source("sums", local(tmp_path, COPY + b'\n{"question": "Three?"}')).records(["question", "answer"])


def test_the_real_files_are_all_known(third_party_data):
    origins = {name: find_source(name, third_party_data / "datasets").identity.origin for name in sources.source_pins()}
    assert UNKNOWN_FILE not in origins.values()
    assert origins["ifeval"].startswith("hf://datasets/google/IFEval@966cd895")


@pytest.mark.parametrize("last", [b"", b"\r\n"])
@pytest.mark.parametrize("name", sources.source_pins())
def test_the_real_files_keep_their_identity_in_a_checkout_with_crlf(third_party_data, tmp_path, name, last):
    clean = find_source(name, third_party_data / "datasets")
    data = clean.path.read_bytes().replace(b"\n", b"\r\n") + last
    folder = local(tmp_path, data, f"{clean.path.parent.name}/{clean.path.name}")
    assert find_source(name, folder).identity == clean.identity


@pytest.fixture
def archive(monkeypatch):
    """The bytes of an archive that is pinned as the sentence model."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as packed:
        for name, data in {**ENGLISH, "../german/abbrev_types.txt": b"usw"}.items():
            packed.writestr(f"punkt_tab/english/{name}", data)
    pin = sources.PunktPin(urls=[], sha256=sha256(file.getvalue()), files={k: sha256(v) for k, v in ENGLISH.items()})
    monkeypatch.setattr(sources, "punkt_pin", lambda: pin)
    return file.getvalue()


def files_in(root):
    assert (root / sources.ENGLISH).is_dir()
    return {path.name: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_punkt_is_fetched_once_and_again_if_damaged(archive, monkeypatch):
    with serving(lambda path: (200, {}, archive if path == "/old" else b"a newer archive")) as (url, asked):
        monkeypatch.delenv(sources.MIRROR_VARIABLE)
        sources.punkt_pin().urls.extend([f"{url}/new", f"{url}/old"])
        root = sources.ensure_punkt(None)
        assert files_in(sources.ensure_punkt(None)) == ENGLISH
        assert asked == ["/new", "/old"]
        (root / sources.ENGLISH / "collocations.tab").write_text("damaged")
        assert files_in(sources.ensure_punkt(None)) == ENGLISH
        assert len(asked) == 4


@pytest.mark.parametrize(
    ("answer", "limits", "kind", "cause"),
    [
        ((200, {}, b"other"), {}, UnavailableError, "is not NLTK's sentence model"),
        ((404, {}, b""), {}, UnavailableError, "HTTP 404"),
        ((503, {}, b""), {}, TransientError, "HTTP 503"),
        ((200, {"Content-Length": 99}, b"cut"), {}, TransientError, "ChunkedEncodingError"),
        ((200, {}, b"large"), {"MAX_ARCHIVE_BYTES": 4}, UnavailableError, "the answer is over"),
        ((200, {}, b"slow"), {"PACE": Pace(20, -1e-9)}, TransientError, "stalled"),
    ],
)
def test_a_bad_download_of_punkt_leaves_nothing(archive, tmp_path, monkeypatch, answer, limits, kind, cause):
    for name, value in limits.items():
        monkeypatch.setattr(sources, name, value)
    with serving(lambda _: answer) as (url, _), pytest.raises(kind, match=f"{cause}.*--data-dir"):
        monkeypatch.setenv(sources.MIRROR_VARIABLE, url)
        sources.ensure_punkt(None)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_punkt_from_a_local_folder_is_kept_in_the_cache(archive, tmp_path):
    for name, data in ENGLISH.items():
        local(tmp_path, data.replace(b"\n", b"\r\n"), f"{sources.LOCAL_FOLDER}/{name}")
    sources.ensure_punkt(tmp_path)
    assert files_in(sources.ensure_punkt(None)) == ENGLISH


def test_punkt_from_a_local_archive(archive, tmp_path):
    assert files_in(sources.ensure_punkt(local(tmp_path, archive, "punkt_tab.zip"))) == ENGLISH


def test_an_edited_punkt_file_is_refused(archive, tmp_path):
    local(tmp_path, b"dr\nmr\nms", f"{sources.LOCAL_FOLDER}/abbrev_types.txt")
    with pytest.raises(UnavailableError, match=r"abbrev_types\.txt is missing, or is not NLTK's pinned file"):
        sources.ensure_punkt(tmp_path)
