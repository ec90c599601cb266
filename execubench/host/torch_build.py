"""Installs torch, taking a CPU build wherever one is on offer: the CUDA build is five times the size."""

import configparser
import logging
import os
import sys
from pathlib import Path

from platformdirs import site_config_path, user_config_path

from execubench.environments.build import Environment
from execubench.errors import ExecubenchError

log = logging.getLogger(__name__)

PIP_TO_UV = {"find-links": "UV_FIND_LINKS", "index-url": "UV_DEFAULT_INDEX", "extra-index-url": "UV_INDEX"}


def install_torch(environment: Environment, version: str) -> None:
    if sys.platform == "linux":
        if _install_cpu_build(environment, version):
            return
        log.warning(
            "No CPU build of torch %s is on offer, so the default build is installed: about 3 GB to download and "
            "5 GB on disk. To avoid that, stop now and point PIP_FIND_LINKS at a folder with a CPU wheel.",
            version,
        )
    environment.install(f"torch=={version}")


def _install_cpu_build(environment: Environment, version: str) -> bool:
    wanted = ["--no-deps", f"torch=={version}+cpu"]
    attempts = [(["--index-strategy", "unsafe-first-match"], pip_settings_for_uv()), (["--torch-backend", "cpu"], {})]
    for options, env in attempts:
        try:
            environment.install(*wanted, *options, env=env)
        except ExecubenchError as error:
            log.debug("No CPU build of torch with %s: %s", options, error)
        else:
            return True
    return False


def pip_settings_for_uv() -> dict[str, str]:
    """uv reads its own settings but not pip's. They travel as variables, since an index URL may hold a password."""
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(_pip_config_files())
    except (configparser.Error, UnicodeDecodeError):
        log.warning("pip's configuration can't be read, so it is not used to look for a CPU build of torch")
    translated = {}
    for option, variable in PIP_TO_UV.items():
        configured = config.get("install", option, fallback=config.get("global", option, fallback=""))
        values = os.environ.get(f"PIP_{option.upper().replace('-', '_')}", configured).split()
        if option == "find-links":
            # pip passes over a folder that is not there; uv stops.
            links = [link for link in values if "://" in link or Path(link).exists()]
            values = [",".join(filter(None, [os.environ.get(variable), *links]))] if links else []
        elif variable in os.environ:
            continue
        if values:
            translated[variable] = " ".join(values)
    return translated


def _pip_config_files() -> list[Path]:
    """In pip's order: a later file overrides an earlier one."""
    folders = [site_config_path("pip"), Path("/etc"), Path.home() / ".pip", user_config_path("pip"), Path(sys.prefix)]
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    return [folder / "pip.conf" for folder in folders] + ([Path(named)] if named else [])
