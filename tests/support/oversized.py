"""Input that is past a limit or damaged. Each case writes its files, and returns a command and words of its refusal."""

import gzip
import json
import struct
import tarfile
import zipfile
from functools import partial

from tests.support import SMALL, TINY, copy_of_tiny


def template(text, words, folder):
    model = copy_of_tiny(folder / "model", leave_out=["chat_template.jinja"])
    (folder / "model/chat_template.jinja").write_text(text)
    return ["host", "run", "--model", model, "--prompt", "Hello"], words


def plan(workloads, folder):
    (folder / "plan.yaml").write_text(json.dumps({"models": [str(TINY)], "workloads": workloads}))
    return ["run", "plan.yaml"], "Ask for fewer"


def header(name, kind, size=0, link=""):
    member = tarfile.TarInfo(name)
    member.type, member.size, member.linkname = kind, size, link
    return member.tobuf(tarfile.GNU_FORMAT)


def tar(start, repeated, times, words, folder):
    """Write a tar.gz of any size at once, as gzip streams that follow each other."""
    (folder / "a.tar.gz").write_bytes(
        gzip.compress(start) + gzip.compress(repeated) * times + gzip.compress(bytes(1024))
    )
    return ["compare", "binaries", "a.tar.gz", "a.tar.gz"], words


def zip_of_folders(folder):
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        for number in range(51_000):
            archive.mkdir(str(number))
    return ["compare", "binaries", "a.zip", "a.zip"], "folders"


def array(data, folder):
    (folder / "a.npy").write_bytes(data)
    return ["run", "--model", SMALL, "--input", "a.npy"], "is no array"


def npy(text):
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(text)) + text.encode()


THOUSAND = list(range(1, 1001))
CASES = {
    "template that rounds": partial(template, "{{ 1|round(-400000000) }}", "runs for over 3 s"),
    "template that sums": partial(template, "{{ ([[0]*1000]*100000)|sum(start=[])|length }}", "runs for over 3 s"),
    "template of 1.5 GB": partial(template, '{{ "x"|center(1500000000)|length }}', "takes over 400 MiB"),
    "nested template": partial(template, "{% if x %}" * 150 + "{% endif %}" * 150, "nested too deeply"),
    "million shapes": partial(plan, {"name": "speed", "prompt_tokens": THOUSAND, "steps": THOUSAND}),
    "million rows": partial(plan, {"name": "speed", "rows": 1_000_000}),
    "million jobs": partial(plan, [{"name": "smoke", "replicates": 1000}] * 1000),
    "name of 3 GiB": partial(tar, header("long", b"L", 3 * 2**30), b"a" * 2**20, 3 * 2**10, "names take over"),
    "ten million folders": partial(tar, b"", header("a", tarfile.DIRTYPE) * 10_000, 1000, "folders"),
    "link to nothing": partial(tar, header("a", tarfile.LNKTYPE, link="b"), b"", 0, "damaged"),
    "zip of folders": zip_of_folders,
    "shape of 10^30": partial(array, npy(f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({10**30},)}}")),
    "unclosed header": partial(array, npy("{'descr': '<f4', 'shape': (")),
    "junk zip as an array": partial(array, b"PK\x03\x04junk"),
}
