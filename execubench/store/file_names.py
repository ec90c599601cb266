"""The names of users' files of questions, by their bucket. No record holds them, so that none is ever published."""

from execubench.common.files import write_text
from execubench.common.text import printable
from execubench.store.base import Store

FOLDER = "file-names"


def keep_file_name(store: Store, bucket: str, name: str) -> None:
    (store.root / FOLDER).mkdir(parents=True, exist_ok=True)
    write_text(store.root / FOLDER / bucket, printable(name))


def file_names(store: Store) -> dict[str, str]:
    return {file.name: file.read_text("utf-8", "replace") for file in (store.root / FOLDER).glob("[!.]*")}
