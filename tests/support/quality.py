"""What the tests of the datasets share."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from execubench.models.chat_template import read_chat_template
from execubench.models.tokenizer import Tokenizer
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import Exchange
from execubench.schemas.workload import WorkloadSpec
from execubench.workloads.base import Subject
from execubench.workloads.registry import checked_entry, find_workload
from execubench.workloads.verdicts import Conversation, Tally
from tests.support import ROOT

TINY = ROOT / "tests/fixtures" / "tiny_llm"


def execubench(*arguments, env=None):
    command = [sys.executable, "-m", "execubench", *map(str, arguments)]
    # Offline, or the Hub's client would spend 23 s on each file that the dead endpoint does not give.
    env = {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=env)


def parse_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def plan(name, data_dir=None, window=8192, **settings):
    """The spec as a job reads it back from its file."""
    template = read_chat_template(TINY / "chat_template.jinja", None)
    subject = Subject(Tokenizer(TINY / "tokenizer.json"), template, window, data_dir=data_dir)
    entry = checked_entry(WorkloadEntry(name=str(name), **settings))
    return WorkloadSpec.model_validate_json(find_workload(entry.name).plan(entry, subject).model_dump_json())


class ScriptedSession:
    """Gives the replies in order. None stands for a request that overflows the window."""

    def __init__(self, replies):
        self.replies = iter(replies)
        self.exchanges = []

    def ask(self, ask, read_calls=None):
        reply = next(self.replies)
        outcome = {"status": "overflow", "error": "too long"} if reply is None else {"status": "ok", "reply": reply}
        asked = {"max_tokens": ask.max_tokens, "reuse_cache": ask.reuse_cache, "messages": ask.prompt}
        self.exchanges.append(Exchange(started_ns=0, ended_ns=1, **asked, **outcome))
        return self.exchanges[-1]


def converse(spec, replies_by_row):
    rows = {row.id: row for row in spec.rows}
    conversations = []
    for row_id, replies in replies_by_row.items():
        session = ScriptedSession(replies)
        find_workload(spec.name).converse(rows[row_id], spec.buckets[0], session)
        conversations.append(Conversation(rows[row_id], session.exchanges))
    return conversations


def grade(spec, replies_by_row, data_dir=None):
    return find_workload(spec.name).grade(converse(spec, replies_by_row), data_dir)


def totals(verdicts, metric):
    scores = [verdict.scores[metric] for verdict in verdicts if isinstance(verdict.scores[metric], Tally)]
    return sum(score.hits for score in scores), sum(score.of for score in scores)


@contextmanager
def serving(answer):
    """A loopback server. ``answer(path)`` gives status, headers and body. Yields its address and the paths asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
