"""The command that builds this installation again, with the CUDA kernels."""

import json
import os
import shlex
import sys
from importlib import metadata
from typing import Any

from pymonitor import _native


def build_problem() -> str:
    """Why the build has no kernels for its machine, and the cure. It is empty if all was well."""
    return _native.CUDA_PROBLEM.replace("{build again}", how_to_rebuild())


def how_to_rebuild() -> str:
    installer, origin = _how_it_was_installed()
    settings = ["PYMONITOR_CUDA=1"]
    if os.environ.get("TORCH_CUDA_ARCH_LIST"):  # images set one, which may lack this card
        settings.append("TORCH_CUDA_ARCH_LIST=")
    # Left alone, an installer says "already satisfied" or takes the wheel that it built before.
    # And without --no-deps, it would reinstall torch too.
    if installer == "uv":
        command = ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]
    else:
        command = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]
    source = _source_in(origin)
    line = shlex.join([*settings, *command, "--no-deps", *(source or ["."])])
    return f"run `{line}`" if source else f"run `{line}` in a clone of pymonitor"


def _how_it_was_installed() -> tuple[str, dict[str, Any]]:
    # In a checkout, the first that is found is the build's own egg-info, which has no installer.
    for distribution in metadata.distributions(name="pymonitor"):
        if installer := distribution.read_text("INSTALLER"):
            return installer.strip(), json.loads(distribution.read_text("direct_url.json") or "{}")
    return "pip", {}


def _source_in(origin: dict[str, Any]) -> list[str]:
    """The installer's arguments for the sources of a direct_url.json, if it names any."""
    url = origin.get("url", "")
    if not url or url.endswith(".whl"):
        return []
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if folder := origin.get("subdirectory"):
        url += f"#subdirectory={folder}"
    return ["--editable", url] if origin.get("dir_info", {}).get("editable") else [url]
