"""``conda_package CHANNEL FILE SHA256 FOLDER``: downloads one conda package, checks its hash and unpacks it."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Channel, Client
from rattler.networking import RetryMiddleware
from rattler.package_streaming import download_to_path, extract

from execubench.common.hashing import sha256_file

TIMEOUT_S = 1800


def fetch(channel: str, file: str, sha256: str, folder: Path) -> None:
    archive = folder.with_name(Path(file).name)
    client = Client([RetryMiddleware()], timeout=TIMEOUT_S)
    asyncio.run(download_to_path(client, Channel(channel).base_url + file, archive))
    # rattler's own download_and_extract takes a hash, and does not check it.
    found = sha256_file(archive)
    if found != sha256:
        raise OSError(f"{archive.name} has the sha256 {found}, and {sha256} is pinned")
    extract(archive, folder)


if __name__ == "__main__":
    channel, file, sha256, folder = sys.argv[1:]
    try:
        fetch(channel, file, sha256, Path(folder))
    except (OSError, RuntimeError) as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)  # rattler's threads can crash the interpreter's orderly shutdown.
