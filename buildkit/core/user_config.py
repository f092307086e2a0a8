"""The settings that the user has already made for pip and for conda."""

import configparser
import os
import sys
from pathlib import Path
from typing import Any

from buildkit.core.errors import InputError
from buildkit.core.files import read_text

_PIP_SECTIONS = ("global", "install", "download")
_PIP_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}


def user_path(text: str) -> Path:
    """Unlike `Path.expanduser`, this does not fail for a user who has no home."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def pip_config() -> dict[str, str]:
    """By the long option's name. As in pip, a later file wins, and a PIP_ variable over all."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _readable(_pip_files()):
        try:
            parser.read_string(read_text(path))
        except configparser.Error:  # its text would quote the line, and so perhaps a password
            raise InputError(
                f"pip's settings in {path} cannot be read.",
                "Write them as 'name = value' lines under '[global]'.",
            ) from None
    pairs = [pair for name in _PIP_SECTIONS if name in parser for pair in parser[name].items()]
    pairs += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_")]
    named = ((key.lower().replace("_", "-").removeprefix("--"), value) for key, value in pairs)
    return {_PIP_ALIASES.get(key, key): value.strip() for key, value in named if value.strip()}


def conda_config(*, skip_broken: bool = False) -> dict[str, Any]:
    """The keys of every .condarc. As in conda, a later file wins, and a variable over all."""
    config: dict[str, Any] = {}
    for path in _readable(_conda_files()):
        import yaml

        try:
            config |= yaml.safe_load(os.path.expandvars(read_text(path))) or {}
        except (yaml.YAMLError, RecursionError, TypeError, ValueError, InputError):
            if not skip_broken:
                cause = f"conda's settings in {path} cannot be read."
                raise InputError(cause, "Write them as 'name: value' lines.") from None
    for key in ("ssl_verify", "channel_alias"):
        config[key] = os.environ.get(f"CONDA_{key.upper()}") or config.get(key)
    return config


def _pip_files() -> list[str]:
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    shared = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    system = [*(f"{folder}/pip/pip.conf" for folder in shared), "/etc/pip.conf"]
    own = [] if _readable([named]) else ["~/.pip/pip.conf", f"{_config_home()}/pip/pip.conf"]
    return [*system, *own, f"{sys.prefix}/pip.conf", named]


def _conda_files() -> list[str]:
    root, prefix = os.environ.get("CONDA_ROOT"), os.environ.get("CONDA_PREFIX")
    folders = ["/etc/conda", "/var/lib/conda", root, f"{_config_home()}/conda", "~/.conda"]
    files = [f"{each}/{name}" for each in folders if each for name in (".condarc", "condarc")]
    files += ["~/.condarc", "~/.mambarc", *([f"{prefix}/.condarc"] if prefix else [])]
    return [*files, os.environ.get("CONDARC", "")]


def _config_home() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or "~/.config"


def _readable(names: list[str]) -> list[Path]:
    return [path for path in map(user_path, names) if os.access(path, os.R_OK) and path.is_file()]
