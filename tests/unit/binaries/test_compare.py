import os
import shutil
import struct
import subprocess
import tarfile
import zipfile

import pytest
from macholib.mach_o import LC_CODE_SIGNATURE, LC_UUID
from macholib.MachO import MachO

from execubench import binaries
from execubench.binaries import compare_binaries
from execubench.engines.builtin.build import ensure_toolchain
from execubench.errors import ExecubenchError
from tests.support import Cli, skip


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("gcc"):
        skip("gcc is needed")
    folder = tmp_path_factory.mktemp("gcc")
    for name, (operator, build_id) in {"base": ("+", "11"), "rebuilt": ("+", "22"), "changed": ("|", "11")}.items():
        flags = ["-shared", "-O0", "-x", "c", "-", f"-Wl,--build-id=0x{build_id * 20}", "-o", folder / f"{name}.so"]
        subprocess.run(["gcc", *flags], input=f"int f(int a) {{ return a {operator} 8; }}", text=True, check=True)
    return folder


@pytest.mark.integration
def test_a_build_id_is_told_from_an_instruction(built, tmp_path):
    cli = Cli(tmp_path)
    (same,) = cli.json("compare", "binaries", built / "base.so", built / "rebuilt.so")["files"]
    assert same["verdict"] == "identical_except_build_id"
    assert same["a_build_id"] == "11" * 20
    assert same["b_build_id"] == "22" * 20
    assert same["a_sha256"] != same["b_sha256"]
    (other,) = cli.json("compare", "binaries", built / "base.so", built / "changed.so", code=3)["files"]
    assert other["verdict"] == "changed"
    assert other["sections"] == [".text"]
    assert "1 identical" in cli("compare", "binaries", built / "base.so", built / "base.so").stdout


@pytest.mark.integration
def test_a_byte_outside_every_section_and_a_broken_elf_are_changes(built, tmp_path):
    data = (built / "rebuilt.so").read_bytes()
    for change, sections in ((data + b"\0", ["(headers or padding)"]), (data[:100], None)):
        (tmp_path / "b.so").write_bytes(change)
        (found,) = compare_binaries(built / "base.so", tmp_path / "b.so")["files"]
        assert found["verdict"] == "changed"
        assert found.get("sections") == sections


@pytest.mark.integration
def test_folders_and_archives_of_any_kind_meet_file_by_file(built, tmp_path):
    def jar(text):
        with zipfile.ZipFile(path := tmp_path / f"{text}.jar", "w") as archive:
            archive.writestr("A.class", text)
        return path

    with zipfile.ZipFile(tmp_path / "old.AAR", "w") as old:
        for name, file in {
            "jni/lib.so": built / "base.so",
            "classes.jar": jar("one"),
            "gone": built / "base.so",
        }.items():
            old.write(file, f"lib-1.0/{name}")
    (new := tmp_path / "lib-1.1/jni").mkdir(parents=True)
    shutil.copy(built / "rebuilt.so", new / "lib.so")
    shutil.copy(jar("two"), new.parent / "classes.jar")
    (new.parent / "link").symlink_to("/etc/passwd")
    with tarfile.open(tmp_path / "new.tar.gz", "w:gz") as archive:
        archive.add(new.parent, "lib-1.1")

    found = {
        each["path"]: each["verdict"]
        for each in compare_binaries(tmp_path / "old.AAR", tmp_path / "new.tar.gz")["files"]
    }
    assert found == {
        "classes.jar!/A.class": "changed",
        "gone": "removed",
        "jni/lib.so": "identical_except_build_id",
        "link": "added",
    }
    with tarfile.open(tmp_path / "flat.tar", "w") as archive:
        archive.add(new.parent, ".")
    assert compare_binaries(new.parent, tmp_path / "flat.tar")["counts"] == {"identical": 3}


def test_a_bomb_and_a_damaged_archive_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(bomb := tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../zeros", bytes(2**21))
    (cut := tmp_path / "cut.zip").write_bytes(bomb.read_bytes()[:-30])
    with pytest.raises(ExecubenchError, match="damaged"):
        compare_binaries(bomb, cut)
    monkeypatch.setattr(binaries, "MAX_BYTES", 2**20)
    with pytest.raises(ExecubenchError, match="in parts"):
        compare_binaries(bomb, bomb)


def test_sizes_and_their_change_are_given(tmp_path):
    for side, files in (("a", {"grown": 10, "gone": 5}), ("b", {"grown": 1200})):
        (tmp_path / side).mkdir()
        for name, size in files.items():
            (tmp_path / side / name).write_bytes(bytes(size))
    found = compare_binaries(tmp_path / "a", tmp_path / "b")
    assert [[each[key] for key in ("a_bytes", "b_bytes", "change_bytes")] for each in found["files"]] == [
        [5, None, -5],
        [10, 1200, 1190],
    ]
    assert "15 in A, 1,200 in B (+1,185)" in Cli(tmp_path)("compare", "binaries", "a", "b", code=3).stdout


@pytest.mark.integration
def test_a_static_library_is_compared_by_its_members(built, tmp_path):
    for name, member, date in (("a", "base", 10**9), ("b", "base", 2 * 10**9), ("c", "changed", 10**9)):
        file = shutil.copy(built / f"{member}.so", tmp_path / "a_member_with_a_long_name.o")
        os.utime(file, (date, date))
        subprocess.run(["ar", "rcsU", tmp_path / f"{name}.a", file], check=True)
    (changed,) = compare_binaries(tmp_path / "a.a", tmp_path / "c.a")["files"]
    assert (tmp_path / "a.a").read_bytes() != (tmp_path / "b.a").read_bytes()
    assert compare_binaries(tmp_path / "a.a", tmp_path / "b.a")["verdict"] == "identical"
    assert changed["path"] == "a_member_with_a_long_name.o"
    assert changed["sections"] == [".text"]
    (tmp_path / "cut.a").write_bytes((tmp_path / "a.a").read_bytes()[:-100])
    with pytest.raises(ExecubenchError, match="damaged"):
        compare_binaries(tmp_path / "a.a", tmp_path / "cut.a")


@pytest.fixture(scope="module")
def mach_o(tmp_path_factory):
    """Real libraries, linked by zig. On arm64 each has a signature, which holds the name of its file."""
    folder = tmp_path_factory.mktemp("mach-o")
    zig = [ensure_toolchain("1.5.1", "x86_64").python, "-I", "-m", "ziglang"]
    for name, operator, target in (("base", "+", "aarch64"), ("changed", "|", "aarch64"), ("intel", "+", "x86_64")):
        (folder / "f.c").write_text(f"int f(int a) {{ return a {operator} 8; }}")
        flags = ["-target", f"{target}-macos", "-shared", "-nostdlib", "-O1", "-g0", "-Wl,-install_name,f.dylib"]
        subprocess.run([*zig, "cc", *flags, "f.c", "-o", name], cwd=folder, check=True, timeout=300)
    return folder


def rebuilt(path, to):
    """Copy a library with another UUID and, if it is signed, another signature."""
    data = bytearray(path.read_bytes())
    for command, body, _ in MachO(str(path)).headers[0].commands:
        if command.cmd == LC_UUID:
            data = data.replace(bytes(body.uuid), b"another uuid, 16")
        if command.cmd == LC_CODE_SIGNATURE:
            data[body.dataoff + 100] ^= 1
    to.write_bytes(data)
    return to


def fat(to, *parts):
    header = struct.pack(">II", 0xCAFEBABE, len(parts))
    body = b""
    for data in (part.read_bytes() for part in parts):
        header += struct.pack(">IIIII", *struct.unpack_from("<II", data, 4), 2**14 + len(body), len(data), 14)
        body += data + bytes(-len(data) % 2**14)
    to.write_bytes(header.ljust(2**14, b"\0") + body)
    return to


@pytest.mark.slow
def test_a_mach_o_files_uuid_and_signature_are_told_from_an_instruction(mach_o, tmp_path):
    base, changed, intel = (mach_o / name for name in ("base", "changed", "intel"))
    again = rebuilt(base, tmp_path / "again")
    universal = fat(tmp_path / "a", base, intel)
    assert compare_binaries(base, again)["verdict"] == "identical_except_build_id"
    assert compare_binaries(base, changed)["files"][0]["sections"] == ["__TEXT,__text"]
    assert (
        compare_binaries(universal, fat(tmp_path / "b", again, rebuilt(intel, tmp_path / "i")))["verdict"]
        == "identical_except_build_id"
    )
    assert compare_binaries(universal, fat(tmp_path / "c", changed, intel))["files"][0]["sections"] == [
        "ARM64:__TEXT,__text"
    ]


def test_the_cases(cases):
    folder = cases / "binaries"
    assert compare_binaries(folder / "one.a", folder / "two.a")["verdict"] == "identical"
    assert compare_binaries(folder / "one.macho", folder / "two.macho")["verdict"] == "identical_except_build_id"
