"""uv reads its own settings but not pip's, so those are passed on. As variables: an index URL may hold a password."""

import configparser
import logging
import os
import sys
from pathlib import Path

from platformdirs import site_config_path, user_config_path

log = logging.getLogger(__name__)


def main_index() -> dict[str, str]:
    """Return the variables that lead uv to pip's mirror, without which nothing may be reachable.

    uv's own setting wins.
    """
    urls = _pip_setting("index-url")
    return {"UV_DEFAULT_INDEX": urls[0]} if urls and not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & set(os.environ) else {}


def further_sources() -> dict[str, str]:
    # pip passes over a folder that is not there; uv stops.
    links = [link for link in _pip_setting("find-links") if "://" in link or Path(link).exists()]
    sources = {"UV_FIND_LINKS": (",", links), "UV_INDEX": (" ", _pip_setting("extra-index-url"))}
    return {
        variable: separator.join(filter(None, [os.environ.get(variable), *values]))
        for variable, (separator, values) in sources.items()
        if values
    }


def _pip_setting(option: str) -> list[str]:
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(_config_files())
    except (configparser.Error, UnicodeDecodeError):
        log.warning("pip's configuration can't be read, so its %s is not used", option)
    configured = config.get("install", option, fallback=config.get("global", option, fallback=""))
    return os.environ.get(f"PIP_{option.upper().replace('-', '_')}", configured).split()


def _config_files() -> list[Path]:
    """List pip's settings files in pip's order: a later file overrides an earlier one."""
    folders = [site_config_path("pip"), Path("/etc"), Path.home() / ".pip", user_config_path("pip"), Path(sys.prefix)]
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    return [folder / "pip.conf" for folder in folders] + ([Path(named)] if named else [])
