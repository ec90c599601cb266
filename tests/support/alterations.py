"""Changes to results that are sealed again, as someone who wants them to verify would, and searches of them."""

import json
from contextlib import contextmanager

import pyarrow.parquet as pq

from execubench.common.hashing import sha256_file
from execubench.publish.checking import verify_publication
from execubench.verification.results import verify_results


def results_problems(results):
    return _all_of(verify_results(results))


def publication_problems(folder):
    return _all_of(verify_publication(folder))


def _all_of(found):
    """Return every reason for an exit code other than 0."""
    return [*found.problems, *map(str, found.differences), *([] if found.problems else found.not_checked)]


def reseal(folder):
    """Bring the sizes and hashes in a results folder's manifest, or in a published folder's list, up to date."""
    is_published = (folder / "publication.json").exists()
    for inner in folder.glob("results/*") if is_published else ():
        reseal(inner)
    with edited(folder / ("publication.json" if is_published else "manifest.json")) as listed:
        for entry in (each for each in listed["files"] if (folder / each["path"]).exists()):
            sha256 = sha256_file(folder / entry["path"])
            if entry.get("source_sha256") == entry["sha256"]:
                entry["source_sha256"] = sha256
            entry.update(bytes=(folder / entry["path"]).stat().st_size, sha256=sha256)


@contextmanager
def edited(file):
    value = json.loads(file.read_text())
    yield value
    file.write_text(json.dumps(value, indent=2) + "\n")


def alterations(value, chance):
    """Yield each field's name with a copy of a JSON value in which it is changed, dropped, or has a new neighbour.

    Of a field that occurs many times, as in the items of a list, ``chance`` chooses one.
    """
    places = {}
    for name, path in _fields(value, "", ()):
        places.setdefault(name, []).append(path)
    for name, paths in places.items():
        for alter in (_change, _drop, _add):
            copy = json.loads(json.dumps(value))
            *outer, key = chance.choice(paths)
            holder = copy
            for step in outer:
                holder = holder[step]
            alter(holder, key)
            if copy != value:
                yield name, alter.__name__.strip("_"), copy


def _fields(value, name, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            own = f"{name}.*" if name.endswith("metrics") else f"{name}.{key}".lstrip(".")
            yield own, (*path, key)
            yield from _fields(inner, own, (*path, key))
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _fields(inner, name, (*path, index))


def _change(holder, key):
    value = holder[key]
    if isinstance(value, bool):
        holder[key] = not value
    elif isinstance(value, int):
        holder[key] = value + 1
    elif isinstance(value, float):
        holder[key] = value * 0.9 if value else 0.01
    elif isinstance(value, str):  # A hash stays one, and a time a time.
        holder[key] = value[:3] + ("1" if value[3:4] != "1" else "2") + value[4:]
    elif isinstance(value, list):
        holder[key] = value[1:]
    elif value is None:
        holder[key] = 1


def _drop(holder, key):
    del holder[key]


def _add(holder, key):
    value = holder[key]
    if isinstance(value, list):
        value.append(value[0] if value else "added")
    elif isinstance(value, dict):
        value["added"] = next(iter(value.values()), 1)
    elif key == next(iter(holder)):
        holder["added"] = 1


def found_in(folder, *texts):
    """Search every byte, and Parquet files unpacked too."""
    files = [file for file in folder.rglob("*") if file.is_file() and not file.is_symlink()]
    assert files
    held = {file: file.read_bytes() for file in files}
    held |= {
        file: held[file] + str(pq.read_table(file).to_pylist()).encode() for file in files if file.suffix == ".parquet"
    }
    return [(file.name, text) for file, data in held.items() for text in map(str, texts) if text.encode() in data]
