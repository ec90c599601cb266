"""What leaves this machine in a published folder, and who signed it."""

import getpass
import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from execubench.common.text import _names, without_local_names
from execubench.errors import EvidenceError, ExecubenchError
from execubench.publish.build import build_publication
from tests.support import ROOT, copy_of_tiny, skip, wait_for
from tests.support.alterations import edited, found_in, publication_problems
from tests.support.records import reported
from tests.support.scripted_engine import planned, scripted_job

USER = "marta-k"
PROMPT = "Name the product that we launch in spring"
KILLED_WHILE_COPYING = """
import os, shutil, sys
from pathlib import Path
from execubench.publish.build import build_publication
copy = shutil.copyfile
def copy_and_die(source, target):
    copy(source, target)
    if "/out/" in str(target) and str(target).endswith("requests.jsonl"):
        os.kill(os.getpid(), 9)
shutil.copyfile = copy_and_die
build_publication(Path(sys.argv[1]), Path(sys.argv[2]), None)
"""


def test_a_run_with_a_job_that_lost_its_model_is_published_without_a_path_or_a_name(cli):
    cli.env |= {"USER": USER, "LOGNAME": USER}
    model = copy_of_tiny(cli.folder / "home" / USER / "my models")
    plan = {
        "models": [str(model)],
        "workloads": [{"name": "speed", "rows": 400, "prompt_tokens": [32], "steps": [16]}, "smoke"],
    }
    (cli.folder / "plan.yaml").write_text(json.dumps(plan))
    with cli.start("run", "plan.yaml", "--threads", 1) as process:
        wait_for(lambda: any(file.stat().st_size for file in cli.store.glob("raw/*/requests.jsonl")), every_s=0.01)
        model.unlink()
        process.communicate(timeout=300)
    assert process.returncode == 1
    cli("publish", "latest", "--out", "out")
    assert "tiny.pte" in (cli.folder / "out/README.md").read_text()
    assert found_in(cli.folder / "out", USER, "my models", cli.folder, ROOT, cli.cache.resolve()) == []


def test_a_sound_run_is_published_without_a_path(cli, finished):
    cli("publish", "latest", "--out", "out")
    assert found_in(cli.folder / "out", cli.folder.parent, ROOT, f"{Path.home()}/", sys.prefix) == []


@pytest.mark.integration
def test_a_killed_publish_leaves_no_withheld_prompt_and_can_be_run_again(store, tmp_path, monkeypatch):
    (tmp_path / "own.csv").write_text(f"prompt,answer\n{PROMPT},Zephyrine\n")
    store.seal(scripted_job(planned(str(tmp_path / "own.csv")), lambda ask: "No.", store.raw("a")).folder)
    results = reported(store).parent
    (left := tmp_path / "left").mkdir()
    monkeypatch.setenv("TMPDIR", str(left))
    assert (
        subprocess.run([sys.executable, "-c", KILLED_WHILE_COPYING, results, left / "out"], check=False).returncode
        == -9
    )
    assert found_in(store.root, PROMPT)
    assert found_in(left, PROMPT, "Zephyrine", tmp_path) == []
    build_publication(results, left / "out", None)
    assert publication_problems(left / "out") == []


def test_a_path_in_an_old_log_is_replaced_and_that_is_recorded(store, tmp_path):
    raw = scripted_job(planned("smoke", rows=1), lambda ask: "Paris", store.raw("a"))
    (raw.folder / "server.log").write_text(f'  File "/home/{USER}/.venv/lib/socketserver.py", line 8\n')
    store.seal(raw.folder)
    assert build_publication(reported(store).parent, tmp_path / "out", None).publication.scrubbed == [
        "raw/a/server.log"
    ]
    assert (tmp_path / "out/raw/a/server.log").read_text() == '  File ".../socketserver.py", line 8\n'
    assert publication_problems(tmp_path / "out") == []


def test_a_path_in_an_old_record_is_refused_with_its_file_and_line(store, tmp_path):
    raw = scripted_job(planned("smoke", rows=1), lambda ask: "Paris", store.raw("a"))
    with edited(raw.folder / "job.json") as job:
        job["caveats"].append(f"/home/{USER}/tiny.pte is large.")
    store.seal(raw.folder)
    with pytest.raises(EvidenceError, match=r"raw/a/job\.json:[0-9]{2,} holds a local path"):
        build_publication(reported(store).parent, tmp_path / "out", None)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (f"Can't read /home/{USER}/a/b.pte.", "Can't read .../b.pte."),
        ("at ~/models/b.pte", "at .../b.pte"),
        (f"{USER}@build-07: no", "<user>@<host>: no"),
        (f"hf://{USER}/repo/a.pte", None),
        ("/data/local/tmp/execubench/a.pte and /proc/1/status", None),
        ("POST /v1/chat/completions at 12 tokens/s, and/or 3/4", None),
    ],
)
def test_local_names_are_replaced_and_nothing_else(text, kept, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: USER)
    monkeypatch.setattr(platform, "node", lambda: "build-07")
    monkeypatch.setattr("execubench.common.text._names", _names.__wrapped__)
    assert without_local_names(text) == (kept or text)


def test_a_full_disk_is_said_in_a_line_and_leaves_nothing(finished, tmp_path, monkeypatch):
    def copy(source, target, real=shutil.copyfile):
        return Path("/dev/full").write_bytes(b"x") if "/out/" in str(target) else real(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy)
    with pytest.raises(ExecubenchError, match=r"^Can't write to \S+: No space left on device\. Nothing was published"):
        build_publication(Path(finished["results"]), tmp_path / "out", None)
    assert not (tmp_path / "out").exists()


def test_an_empty_folder_is_filled_and_not_replaced_since_it_may_be_a_mount_point(finished, tmp_path):
    (out := tmp_path / "out").mkdir()
    before = out.stat().st_ino
    build_publication(Path(finished["results"]), out, None)
    assert (out.stat().st_ino, publication_problems(out)) == (before, [])


def test_a_signature_says_who_sealed_a_folder(cli, finished):
    if not shutil.which("ssh-keygen"):
        skip("install OpenSSH")
    for name in ("ours", "theirs"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", cli.folder / name], check=True)
    cli("publish", "latest", "--out", "out", "--sign", "ours")
    assert "signed by the key SHA256:" in cli("verify", "out", "--signer", "ours.pub").stdout
    assert "was not checked" in cli("verify", "out").stdout
    assert "not a signature of this folder" in cli("verify", "out", "--signer", "theirs.pub", code=2).stderr
    assert "holds no SSH public key" in cli("verify", "out", "--signer", "ours", code=1).stderr
    (cli.folder / "allowed").write_text(
        f"# Ours\r\nlab@example.org {(cli.folder / 'ours.pub').read_text()}", "utf-8-sig"
    )
    cli("verify", "out", "--signer", "allowed")

    with edited(cli.folder / "out/publication.json") as publication:
        publication["pages_sha256"] = "f" * 64
    cli("verify", "out", "--signer", "ours.pub", code=2)
    (cli.folder / "out/publication.json.sig").unlink()
    assert "is not signed" in cli("verify", "out", "--signer", "ours.pub", code=2).stderr
    assert "Can't sign with plan.yaml" in cli("publish", "latest", "--out", "b", "--sign", "plan.yaml", code=1).stderr
    assert not (cli.folder / "b").exists()
