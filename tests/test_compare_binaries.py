import shutil
import subprocess
import tarfile
import zipfile

import pytest

from execubench.compare import members
from execubench.compare.binaries import compare_binaries
from execubench.errors import ExecubenchError
from tests.conftest import skip
from tests.support import Cli


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    if not shutil.which("gcc"):
        skip("gcc is needed")
    folder = tmp_path_factory.mktemp("gcc")
    for name, (operator, build_id) in {"base": ("+", "11"), "rebuilt": ("+", "22"), "changed": ("|", "11")}.items():
        flags = ["-shared", "-O0", "-x", "c", "-", f"-Wl,--build-id=0x{build_id * 20}", "-o", folder / f"{name}.so"]
        subprocess.run(["gcc", *flags], input=f"int f(int a) {{ return a {operator} 8; }}", text=True, check=True)
    return folder


def test_a_build_id_is_told_from_an_instruction(built, tmp_path):
    cli = Cli(tmp_path)
    (same,) = cli.json("compare", "binaries", built / "base.so", built / "rebuilt.so")["files"]
    assert (same["verdict"], same["a_build_id"], same["b_build_id"]) == (
        "identical_except_build_id",
        "11" * 20,
        "22" * 20,
    )
    assert same["a_sha256"] != same["b_sha256"]
    (other,) = cli.json("compare", "binaries", built / "base.so", built / "changed.so", code=3)["files"]
    assert (other["verdict"], other["sections"]) == ("changed", [".text"])
    assert "1 identical" in cli("compare", "binaries", built / "base.so", built / "base.so").stdout


def test_a_byte_outside_every_section_and_a_broken_elf_are_changes(built, tmp_path):
    data = (built / "rebuilt.so").read_bytes()
    for change, sections in ((data + b"\0", ["(headers or padding)"]), (data[:100], None)):
        (tmp_path / "b.so").write_bytes(change)
        (found,) = compare_binaries(built / "base.so", tmp_path / "b.so")["files"]
        assert (found["verdict"], found.get("sections")) == ("changed", sections)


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
    monkeypatch.setattr(members, "MAX_BYTES", 2**20)
    with pytest.raises(ExecubenchError, match="in parts"):
        compare_binaries(bomb, bomb)
