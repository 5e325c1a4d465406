"""A folder that holds all that a run builds and installs, so that Python itself is left alone."""

import os
import shutil
import sys
from pathlib import Path

from tests.builds import ROOT

# Relative to the copy of the checkout.
PACKAGES, EXTENSION, WHEELS = Path("build/packages"), Path("build/installed"), Path(".wheels")

_COPIED = (
    *("benchmarks", "cmake", "csrc", "pymonitor", "tests"),
    *("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml", "requirements-test.txt"),
    "setup.py",
)


def copy_checkout(folder: Path) -> None:
    """Without its extension, which may be from another machine. Earlier builds there are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in _COPIED:
        if (ROOT / name).is_dir():
            shutil.rmtree(folder / name, ignore_errors=True)
            leftovers = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(ROOT / name, folder / name, ignore=leftovers)
        else:
            shutil.copy2(ROOT / name, folder / name)
    (folder / WHEELS).unlink(missing_ok=True)
    (folder / WHEELS).symlink_to(ROOT / WHEELS)


def environment(folder: Path) -> dict[str, str]:
    def before(name: str, *places: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, places), os.environ.get(name)]))

    return {
        **os.environ,
        "PATH": before("PATH", folder / PACKAGES / "bin", Path(sys.executable).parent),
        "PYTHONPATH": before("PYTHONPATH", folder, folder / EXTENSION, folder / PACKAGES),
        "PYTHONUNBUFFERED": "1",
        "TORCH_CUDA_ARCH_LIST": "",  # images set a long one, and only the card present matters
        "HF_HUB_OFFLINE": "1",
        # An image's other plugins are slow to load, and their warnings would be errors.
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "pytest_timeout",
    }
