"""A stand-in for the Hugging Face Hub on loopback, which the real client can read from and write to."""

import base64
import hashlib
import json
import os
import re
import threading
from collections import deque
from contextlib import ExitStack, suppress
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlencode, urlsplit

from huggingface_hub import constants

COMMIT = re.compile(r"[0-9a-f]{40}")
INFO = re.compile(r"/api/(?P<kind>model|dataset)s/(?P<repo>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
RESOLVE = re.compile(r"/((?P<kind>dataset)s/)?(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
WRITE = re.compile(r"/api/datasets/([^/]+/[^/]+)/(preupload|commit)/main")
RANGE = re.compile(r"bytes=(\d*)-(\d*)")
SOURCE_COMMIT = "5" * 40


class LoopbackHub:
    """Inside ``with``, this process and its children talk to this Hub. Cached files go where EXECUBENCH_CACHE says.

    Attributes:
        requests: The method and path of each request, without its query.
        authorizations: The Authorization header of each request, or None.
        page_size: Repositories on a page of a listing.
        lfs_suffixes: Files with these endings are in LFS.
        lfs_hashes: By path, a sha256 to state in place of the true one.
        before_request: Called with the method and path before each answer.
        xet_status: If set, LFS files are announced as Xet's, and its storage answers with this status.
        write_token_status: If set, the request for a token to write to Xet's storage is answered with it.
        private: The repositories that are private.
    """

    def __init__(self):
        self.requests = []
        self.authorizations = []
        self.page_size = 50
        self.lfs_suffixes = (".pte", ".ptd", ".bin", ".safetensors", ".parquet")
        self.lfs_hashes = {}
        self.before_request = lambda method, path: None
        self.xet_status = None
        self.write_token_status = None
        self.private = set()
        self._repos = {}
        self._refused = {}
        self._failures = deque()

    def __enter__(self):
        self._stack = ExitStack()
        server = self._stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.hub = self
        self.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self._stack.callback(server.shutdown)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        self._stack.enter_context(
            mock.patch.multiple(constants, ENDPOINT=self.url, HUGGINGFACE_CO_URL_TEMPLATE=template)
        )
        self._stack.callback(os.environ.__setitem__, "HF_ENDPOINT", os.environ["HF_ENDPOINT"])
        os.environ["HF_ENDPOINT"] = self.url
        return self

    def __exit__(self, *_):
        self._stack.close()

    def publish(self, repo, files, revision=None, repo_type="model"):
        """Make a commit that holds exactly ``files``. ``revision`` is its id, or a branch to move in place of main."""
        revisions = self._repos.setdefault((repo_type, repo), {})
        fresh = hashlib.sha1(repr((repo, len(revisions), [(path, _blob_id(files[path])) for path in files])).encode())
        commit = revision if COMMIT.fullmatch(revision or "") else fresh.hexdigest()
        branch = "main" if revision in (None, commit) else revision
        revisions[commit] = revisions[branch] = (commit, dict(files))
        return commit

    def delete(self, repo, repo_type="model"):
        del self._repos[repo_type, repo]

    def refuse(self, repo, status=403):
        """Answer every request for this repository with ``status``, or as usual again after None. It stays listed."""
        self._refused[repo] = status

    def fail_next(self, count, status=503, headers=None, body=b""):
        self._failures.extend([(status, headers or {}, body)] * count)

    def answer(self, method, target, headers):
        url = urlsplit(target)
        if url.path == "/api/agent-harnesses":  # The client's own look-up, made once, whatever it is asked to do.
            return _error(404, "EntryNotFound")
        self.requests.append((method, unquote(url.path)))
        self.authorizations.append(headers.get("Authorization"))
        self.before_request(*self.requests[-1])
        if self._failures:
            return self._failures.popleft()
        query = parse_qs(url.query)
        if "/xet-write-token/" in url.path and self.write_token_status:
            return _error(self.write_token_status, "")
        if url.path == "/xet/token" or "/xet-write-token/" in url.path:
            access = {"X-Xet-Cas-Url": f"{self.url}/xet/SIGNED", "X-Xet-Access-Token": "dummy"}
            expiry = 2**32
            body = {"casUrl": access["X-Xet-Cas-Url"], "accessToken": "dummy", "exp": expiry}
            return _json(body, access | {"X-Xet-Token-Expiration": expiry})
        if url.path.startswith("/xet/"):
            return self.xet_status, {}, b""
        if url.path == "/api/models":
            return self._listing(query)
        if not (match := INFO.fullmatch(url.path) or RESOLVE.fullmatch(url.path)):
            return _error(404, "EntryNotFound")
        if status := self._refused.get(match["repo"]):
            return _error(status, {401: "GatedRepo", 403: "GatedRepo", 404: "RepoNotFound"}.get(status, ""))
        if (revisions := self._repos.get((match["kind"] or "model", match["repo"]))) is None:
            return _error(404, "RepoNotFound")
        if (found := revisions.get(unquote(match["revision"] or "main"))) is None:
            return _error(404, "RevisionNotFound")
        if match.re is INFO:
            return self._info(match["repo"], *found, "blobs" in query)
        return self._file(unquote(match["path"]), *found, headers.get("Range"))

    def files(self, repo, repo_type="dataset"):
        return dict(self._repos[repo_type, repo]["main"][1])

    def answer_post(self, path, sent):
        """Take a dataset's upload. Xet's storage only fails here, so a test that is to succeed has no LFS suffix."""
        self.requests.append(("POST", path))
        self.before_request("POST", path)
        if path.startswith("/xet/"):
            return self.xet_status, {}, b""
        if path == "/api/validate-yaml":
            return _json({"errors": [], "warnings": []}, {})
        if path == "/api/repos/create":
            asked = json.loads(sent)
            repo = f"{asked['organization']}/{asked['name']}"
            _, headers, body = _json({"url": f"{self.url}/datasets/{repo}"}, {})
            if ("dataset", repo) in self._repos:  # What it is asked of its visibility then changes nothing.
                return 409, headers, body
            self.publish(repo, {".gitattributes": b"*.parquet filter=lfs"}, repo_type="dataset")
            self.private |= {repo} if asked.get("visibility") == "private" else set()
            return 200, headers, body
        repo, action = WRITE.fullmatch(path).groups()
        if status := self._refused.get(repo):
            return _error(status, "")
        return (self._preupload if action == "preupload" else self._commit)(repo, sent)

    def _preupload(self, repo, sent):
        files = self.files(repo)
        ignored = files.get(".gitignore", b"").decode().split()
        answers = [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(self.lfs_suffixes) else "regular",
                "shouldIgnore": any(fnmatch(path, pattern) for pattern in ignored),
                "oid": _blob_id(files[path]) if path in files else None,
            }
            for path in (each["path"] for each in json.loads(sent)["files"])
        ]
        return _json({"files": answers}, {})

    def _commit(self, repo, sent):
        header, *operations = map(json.loads, sent.splitlines())
        head = self._repos["dataset", repo]["main"][0]
        if header["value"].get("parentCommit", head) != head:
            return _error(412, "")
        files = self.files(repo)
        for each in operations:
            if each["key"] == "file":
                files[each["value"]["path"]] = base64.b64decode(each["value"]["content"])
            elif each["key"] != "deletedFile" or files.pop(each["value"]["path"], None) is None:
                return _error(404, "EntryNotFound")
        commit = self.publish(repo, files, repo_type="dataset")
        return _json({"commitOid": commit, "commitUrl": f"{self.url}/datasets/{repo}/commit/{commit}"}, {})

    def _listing(self, query):
        owner = query.get("author", [""])[0].lower()
        start = int(query.get("cursor", [0])[0])
        with_commit = "full" in query or "sha" in query.get("expand", [])
        listed = [
            {"id": repo} | ({"sha": revisions["main"][0]} if with_commit else {})
            for (kind, repo), revisions in sorted(self._repos.items())
            if kind == "model" and repo.lower().startswith(f"{owner}/") and "main" in revisions
        ]
        end = start + self.page_size
        following = f"{self.url}/api/models?{urlencode(query | {'cursor': [end]}, doseq=True)}"
        return _json(listed[start:end], {"Link": f'<{following}>; rel="next"'} if end < len(listed) else {})

    def _info(self, repo, commit, files, with_blobs):
        siblings = [
            {"rfilename": path} | (self._blob(path, data) if with_blobs else {}) for path, data in files.items()
        ]
        return _json({"id": repo, "sha": commit, "private": repo in self.private, "siblings": siblings}, {})

    def _blob(self, path, data):
        blob = {"size": len(data), "blobId": _blob_id(data)}
        if path.endswith(self.lfs_suffixes):
            sha256 = self.lfs_hashes.get(path) or hashlib.sha256(data).hexdigest()
            blob["lfs"] = {"sha256": sha256, "size": len(data), "pointerSize": 134}
        return blob

    def _file(self, path, commit, files, wanted):
        headers = {"X-Repo-Commit": commit, "Accept-Ranges": "bytes"}
        if (data := files.get(path)) is None:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        blob = self._blob(path, data)
        size = len(data)
        headers["ETag"] = f'"{blob["blobId"]}"'
        if "lfs" in blob:
            headers |= {"X-Linked-Etag": f'"{blob["lfs"]["sha256"]}"', "X-Linked-Size": size}
            if self.xet_status:
                headers |= {"X-Xet-Hash": blob["lfs"]["sha256"], "X-Xet-Refresh-Route": f"{self.url}/xet/token"}
        if not (match := RANGE.fullmatch(wanted or "")):
            return 200, headers, data
        first = int(match[1]) if match[1] else max(size - int(match[2]), 0)
        last = min(int(match[2]), size - 1) if match[1] and match[2] else size - 1
        if first > last:
            return 416, headers | {"Content-Range": f"bytes */{size}"}, b""
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, data[first : last + 1]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._send(*self.server.hub.answer(self.command, self.path, self.headers))

    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self._send(*self.server.hub.answer_post(unquote(urlsplit(self.path).path), sent))

    def _send(self, status, headers, body):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _json(value, headers):
    return 200, {"Content-Type": "application/json"} | headers, json.dumps(value).encode()


def _error(status, code):
    return status, {"X-Error-Code": code}, b""


def export_files(name="Tiny", windows=(2048,), *, folder="xnnpack", versions=None, program=None, tokenizer=b"{}"):
    """A repository in the published layout. ``versions`` gives the ExecuTorch version by window."""
    backend, _, target = folder.partition("/")
    files = {"tokenizer.json": tokenizer, "README.md": b"A stand-in."}
    variants = []
    for window in windows:
        label = f"{window // 1024}k" if window >= 1024 else window
        version = (versions or {}).get(window, "1.5.1")
        stem = f"{name}-8da4w-{label}" if backend == "xnnpack" else f"{name}-{backend}-{label}"
        chunks = [f"{stem}-chunk1of2.pte", f"{stem}-chunk2of2.pte"] if backend == "mtk" else []
        parts = {part: program or f"{folder} {part} {version}".encode() for part in chunks or [f"{stem}.pte"]}
        parts |= {f"{name}-embedding-fp32.bin": b"table"} if chunks else {}
        hashes = {part: hashlib.sha256(data).hexdigest() for part, data in parts.items()}
        report = {
            "backend": backend,
            "target": target or None,
            "tokenizer": "tokenizer.json",
            "source": {"id": f"maker/{name}", "sha": SOURCE_COMMIT},
            "toolchain": {"executorch": version},
            "recipe": {"qmode": "8da4w", "group_size": 32, "embedding_quantize": "8,0", "converter": "llama"},
            "window": {"context": window},
            "files": [
                {"path": f"{folder}/{part}", "bytes": len(parts[part]), "sha256": hashes[part]} for part in parts
            ],
            "metadata": {"get_max_context_len": window, "get_max_seq_len": 128},
        }
        files |= {f"{folder}/{part}": data for part, data in parts.items()}
        files[f"{folder}/export-report-{label}.json"] = json.dumps(report, indent=2).encode()
        named = (
            {"files": chunks, "sha256": hashes} if chunks else {"file": f"{stem}.pte", "sha256": hashes[f"{stem}.pte"]}
        )
        variants.append(named | {"size_bytes": sum(map(len, parts.values())), "context": window})
    index = {"runtime_version": version, "source_model": f"maker/{name}", "source_revision": SOURCE_COMMIT}
    return files | {f"{folder}/config.json": json.dumps(index | {"variants": variants}).encode()}
