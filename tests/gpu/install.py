"""Installs what this Python lacks, and then pymonitor, inside the workspace."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.gpu.workspace import EXTENSION, PACKAGES, WHEELS

_PIP = (sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check")
_BUILD_SETTINGS = (
    *("PYMONITOR_CUDA", "CMAKE_ARGS", "CXX"),
    *("CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS", "CUDA_HOME", "CUDA_PATH"),
)


def add_missing_packages() -> None:
    source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.exists() else ["--retries=0"]
    question = ["--dry-run", "--report=-", "--requirement=tests/gpu/requirements.txt"]
    answer = subprocess.run([*_PIP, *source, *question], stdout=subprocess.PIPE, check=False)
    if answer.returncode:
        sys.exit("Packages are missing. With a network, run `make gpu-wheels`, and bring .wheels.")
    packages = [entry["metadata"] for entry in json.loads(answer.stdout)["install"]]
    if missing := [f"{package['name']}=={package['version']}" for package in packages]:
        print("adding", *missing)
        _install(PACKAGES, *source, *missing)


def build_extension() -> str:
    stamp, fingerprint = EXTENSION / "fingerprint", _fingerprint()
    if stamp.exists() and stamp.read_text() == fingerprint:
        return "unchanged since the last part"
    shutil.rmtree(EXTENSION, ignore_errors=True)
    _install(EXTENSION, "--no-index", "--no-build-isolation", ".")
    stamp.write_text(fingerprint)
    return "built"


def _install(target: Path, *arguments: str) -> None:
    command = [*_PIP, "--no-deps", "--no-compile", "--upgrade", f"--target={target}", *arguments]
    if subprocess.run(command, check=False).returncode:
        sys.exit("pip failed: its message is above")


def _fingerprint() -> str:
    """Of the native sources and the machine. The Python sources are run from the checkout."""
    digest = hashlib.sha256(subprocess.check_output([sys.executable, "cmake/cards.py"]))
    for name in _BUILD_SETTINGS:
        digest.update(f"{name}={os.environ.get(name)}".encode())
    files = [Path("CMakeLists.txt"), *Path("cmake").glob("*.*"), *Path("csrc").rglob("*.*")]
    for path in sorted(files):
        digest.update(path.read_bytes())
    return digest.hexdigest()


if __name__ == "__main__":
    add_missing_packages()
    print("extension:", build_extension())
