"""Plants each fault of the catalogs in a copy of the sources, and shows which test catches it."""

import argparse
import re
import shutil
import sys

from tests.builds import ROOT, build, run
from tests.mutants import catalog
from tests.mutants.rebuild import rebuild_extensions

COPY = ROOT / "build/mutants"


def copy_sources():
    """Only what differs, so that an earlier build of the copy stays good."""
    names = run(["git", "ls-files", "-co", "--exclude-standard"]).stdout.splitlines()
    for name in (*names, *(path.relative_to(ROOT) for path in ROOT.glob("pymonitor/*.so"))):
        source, target = ROOT / name, COPY / name
        if source.exists() and not (target.exists() and target.read_bytes() == source.read_bytes()):
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    for target in (*COPY.glob("pymonitor/**/*.py"), *COPY.glob("tests/**/*.py")):
        if not (ROOT / target.relative_to(COPY)).exists():
            target.unlink()


def plant(mutant):
    for edit in mutant.edits:
        text = (COPY / edit["path"]).read_text()
        assert edit["old"] in text, f"{mutant.name} no longer fits {edit['path']}"
        (COPY / edit["path"]).write_text(text.replace(edit["old"], edit["new"], 1))


def first_failure(*arguments):
    pytest = [sys.executable, "-m", "pytest", "-qx", "-m", "not slow", *arguments]
    # The path is for the programs that a test starts, which would import the installed package.
    result = run(pytest, env={"PYTHONPATH": COPY}, cwd=COPY, check=False)
    if failed := re.search(r"^(?:FAILED|ERROR) tests/(\S+::\w+)", result.stdout, re.M):
        return failed[1]
    # A crash, or a file that does not load, proves nothing about the tests.
    assert result.returncode == 0, result.stdout[-4000:]
    return None


def first_failure_without_a_card(suite):
    if suite == "machine code":
        settings = {"PYMONITOR_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "9.0"}
        extension = build("nvcc", root=COPY, env=settings)
        return first_failure(f"--extension={extension}", "tests/native/test_machine_code.py")
    if suite == "kernels":  # these tests compile for themselves
        return first_failure("tests/simt/test_harness.py")
    emulated = f"--extension={build('emulated', '-DPYMONITOR_EMULATE=ON', root=COPY)}"
    likeliest = f"tests/device/{suite}"
    return first_failure(emulated, likeliest) or first_failure(
        emulated, "tests/device", f"--ignore={likeliest}"
    )


def failure_with_no_fault(mutants):
    copy_sources()
    tests = sorted({test for mutant in mutants for test in mutant.tests})
    if tests and (failure := first_failure(*tests)):
        return failure
    suites = {m.suite if "." not in m.suite else "test_step.py" for m in mutants if not m.tests}
    return next(filter(None, map(first_failure_without_a_card, suites)), None)


def failure_with(mutant):
    copy_sources()
    plant(mutant)
    if not mutant.tests:
        return first_failure_without_a_card(mutant.suite)
    if mutant.needs_build:
        rebuild_extensions(COPY, mutant)
    return first_failure(*mutant.tests)


def choose_mutants():
    parser = argparse.ArgumentParser("python -m tests.mutants", description=__doc__)
    parser.add_argument("words", nargs="*", help="only mutants whose names hold one of these")
    parser.add_argument(
        "--catalog", action="append", choices=catalog.names(), help="only this one; may be repeated"
    )
    options = parser.parse_args()
    mutants = [
        mutant
        for name in options.catalog or catalog.names()
        for mutant in catalog.load(name)
        if not options.words or any(word in mutant.name for word in options.words)
    ]
    if not mutants:
        parser.error("no mutant's name holds any of those words")
    return mutants


def main():
    mutants = choose_mutants()
    if failure := failure_with_no_fault(mutants):
        sys.exit(f"{failure} fails with no fault planted")
    survivors = 0
    # File by file, which takes the fewest rebuilds.
    for mutant in sorted(mutants, key=lambda m: m.edits[-1]["path"], reverse=True):
        failure = failure_with(mutant)
        survivors += failure is None
        print(f"{mutant.name}\n    {failure or 'SURVIVED'}", flush=True)
    print(f"{len(mutants) - survivors} of {len(mutants)} caught")
    return bool(survivors)


sys.exit(main())
