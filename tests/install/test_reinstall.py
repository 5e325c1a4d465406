"""The command that is advised for a new build. test_install.py runs one."""

import json
import shlex
import sys

import pytest

from pymonitor import _native
from pymonitor.backends.reinstall import how_to_rebuild
from pymonitor.cli import main

PIP = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-cache-dir --no-deps"
UV = f"uv pip install --python {shlex.quote(sys.executable)} --reinstall --no-cache --no-deps"
GIT = {"url": "file:///repo", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
IN_A_CLONE = f"{PIP} .` in a clone of pymonitor"


@pytest.mark.parametrize(
    ("installer", "origin", "advice"),
    [
        ("pip", GIT, f"{PIP} git+file:///repo@abc`"),
        ("uv", GIT, f"{UV} git+file:///repo@abc`"),
        ("pip", {**GIT, "subdirectory": "a"}, f"{PIP} 'git+file:///repo@abc#subdirectory=a'`"),
        ("pip", {"url": "file:///a.tar.gz"}, f"{PIP} file:///a.tar.gz`"),
        ("uv", {"url": "file:///a", "dir_info": {"editable": True}}, f"{UV} --editable file:///a`"),
        ("pip", {"url": "file:///a.whl"}, IN_A_CLONE),
        ("pip", None, IN_A_CLONE),
    ],
)
def test_command_repeats_the_install(tmp_path, monkeypatch, installer, origin, advice):
    (record := tmp_path / "site/pymonitor-0.1.0.dist-info").mkdir(parents=True)
    (record / "INSTALLER").write_text(f"{installer}\n")
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin))
    (tmp_path / "checkout/pymonitor.egg-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "checkout")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    assert how_to_rebuild() == f"run `PYMONITOR_CUDA=1 {advice}"


def test_command_clears_an_images_list_of_architectures(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    assert "`PYMONITOR_CUDA=1 TORCH_CUDA_ARCH_LIST= " in how_to_rebuild()


def test_info_gives_the_builds_reason(monkeypatch, capsys):
    monkeypatch.setattr(_native, "CUDA_VERSION", None)
    monkeypatch.setattr(_native, "CUDA_PROBLEM", "a cause. A cure, then {build again}")
    main(["info"])
    assert f"none: a cause. A cure, then {how_to_rebuild()}\n" in capsys.readouterr().out
