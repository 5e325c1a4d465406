"""Plants each fault of catalog.toml in a copy of the sources, and shows which test catches it.

Words on the command line pick the mutants whose names hold one of them.
"""

import re
import shutil
import sys

from tests.builds import ROOT, build, run
from tests.mutants import catalog

COPY = ROOT / "build/mutants"


def copy_sources():
    """Only what differs, so that an earlier build of the copy stays good."""
    names = run(["git", "ls-files", "-co", "--exclude-standard"]).stdout.splitlines()
    for name in (*names, next(ROOT.glob("pymonitor/_rule*.so")).relative_to(ROOT)):
        source, target = ROOT / name, COPY / name
        if source.exists() and not (target.exists() and target.read_bytes() == source.read_bytes()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)


def plant(mutant):
    for edit in mutant.edits:
        text = (COPY / edit["path"]).read_text()
        assert edit["old"] in text, f"{mutant.name} no longer fits {edit['path']}"
        (COPY / edit["path"]).write_text(text.replace(edit["old"], edit["new"], 1))


def first_failure(suite):
    if suite == "machine code":
        settings = {"PYMONITOR_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0"}
        extension = build("nvcc", root=COPY, env=settings)
        attempts = [["tests/native/test_machine_code.py"]]
    elif suite == "kernels":
        extension = next(ROOT.glob("pymonitor/_native*.so"))  # these tests compile for themselves
        attempts = [["tests/simt/test_harness.py"]]
    else:
        extension = build("emulated", "-DPYMONITOR_EMULATE=ON", root=COPY)
        attempts = [[f"tests/device/{suite}"], ["tests/device", f"--ignore=tests/device/{suite}"]]
    pytest = [sys.executable, "-m", "pytest", "-qx", "-m", "not slow", f"--extension={extension}"]
    for arguments in attempts:
        result = run([*pytest, *arguments], cwd=COPY, check=False)
        if failed := re.search(r"^(?:FAILED|ERROR) tests/(\S+::\w+)", result.stdout, re.M):
            return failed[1]
        # A crash, or a file that does not load, proves nothing about the tests.
        assert result.returncode == 0, result.stdout[-4000:]
    return None


def main(words):
    mutants = [m for m in catalog.load() if not words or any(word in m.name for word in words)]
    copy_sources()
    for suite in {m.suite if "." not in m.suite else "test_step.py" for m in mutants}:
        if failure := first_failure(suite):
            sys.exit(f"{failure} fails with no fault planted")
    survivors = 0
    # File by file, which takes the fewest rebuilds.
    for mutant in sorted(mutants, key=lambda m: m.edits[-1]["path"], reverse=True):
        copy_sources()
        plant(mutant)
        failure = first_failure(mutant.suite)
        survivors += failure is None
        print(f"{mutant.name}\n    {failure or 'SURVIVED'}", flush=True)
    print(f"{len(mutants) - survivors} of {len(mutants)} caught")
    return bool(survivors)


sys.exit(main(sys.argv[1:]))
