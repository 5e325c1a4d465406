"""What each part of `make test-gpu` runs, the most telling first."""

import os
import sys

from tests.distributed import launch
from tests.gpu.checks import Check

TITLES = {
    "a": "the kernels and the step",
    "b": "every feature",
    "c": "real stacks",
    "d": "the sanitizers",
}

_PYMONITOR = (sys.executable, "-m", "pymonitor")
_PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
_STACKS, _GRAPHS = "tests/device/test_stacks.py", "tests/device/test_graphs.py"
# The rest of tests/device is about the kernels and the step.
_FEATURES = {
    "pymonitor run": "tests/device/test_run.py",
    "track": "tests/device/test_batches.py",
    "rewind": "tests/device/test_rewind.py",
    "several optimizers": "tests/device/test_optimizers.py",
    "checks of the loop": "tests/device/test_loop.py",
}
_TRACING = ("tests/tracing/test_trace.py", "tests/tracing/test_threads.py")
_USE_CARD = "import torch; print('sum', torch.ones(2, device='cuda').sum().item())"
_FIND_CARD = """
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} sees no card. To rehearse: make test-gpu ARGS=--rehearse")
print(f"found {torch.cuda.get_device_name()}, torch {torch.__version__}")
"""


def checks_of(part: str, is_rehearsal: bool) -> list[Check]:
    build = Check(
        "build",
        100,
        [sys.executable, "-m", "tests.gpu.install"],
        expects=r"^extension: (.*)",
        env={} if is_rehearsal else {"PYMONITOR_CUDA": "1"},
        is_prerequisite=True,
    )
    card = Check(
        "card", 30, [sys.executable, "-c", _FIND_CARD], "^found (.*)", is_prerequisite=True
    )
    rest = {"a": _kernels_and_step, "b": _features, "c": _stacks, "d": _sanitizers}[part](
        is_rehearsal
    )
    return [build, *rest] if is_rehearsal else [card, build, *rest]


def _kernels_and_step(is_rehearsal: bool) -> list[Check]:
    device = "cpu" if is_rehearsal else "cuda"
    if is_rehearsal:
        backend, verdicts = r"^cpu +(native kernels)", r"^(torch .*native kernels)"
        cases = ["--case=mlp", "--rounds=2"]
    else:
        backend, verdicts = r"^cuda:0 .*: (native kernels, checked)", r"(\S+  (?:met|missed))$"
        cases = ["--case=gpt2-fp32", "--case=gpt2-bf16", "--case=mlp"]
    own_tests = [
        "tests/device",
        *(f"--ignore={f}" for f in (_STACKS, _GRAPHS, *_FEATURES.values())),
    ]
    demo = [*_PYMONITOR, "demo", "--device", device, *(["--steps=100"] if is_rehearsal else [])]
    bench = [*_PYMONITOR, "bench", "--device", device, *cases]
    return [
        Check("self-check", 25, [*_PYMONITOR, "info"], backend, is_shown=True),
        Check("kernels and step", 110, [*_device_tests(is_rehearsal), *own_tests]),
        Check(
            "fused optimizers",
            20,
            [sys.executable, *_on_device(is_rehearsal), "tests/updaters/test_kernels.py"],
        ),
        Check("demo", 45, demo, r"^  (guarded +[0-2]\.\d+)$"),
        Check("benchmark and targets", 120, bench, verdicts, is_shown=True),
    ]


def _features(is_rehearsal: bool) -> list[Check]:
    pytest = [sys.executable, *_on_device(is_rehearsal)]
    return [
        Check("whole programs", 90, [*pytest, "tests/test_programs.py"]),
        Check("tracing", 55, [*pytest, *_TRACING]),
        *(Check(name, 35, [*_device_tests(is_rehearsal), f]) for name, f in _FEATURES.items()),
    ]


def _stacks(is_rehearsal: bool) -> list[Check]:
    on_device = _on_device(is_rehearsal)
    pytest = [sys.executable, *on_device]
    two_ranks = launch.command(2, *on_device, "tests/distributed/on_each_rank.py")
    # Given several cards, the Trainer would spread each batch over them.
    one_card = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    return [
        Check("autocast, compile", 80, [*_device_tests(is_rehearsal), _STACKS]),
        Check("graph capture", 30, [*_device_tests(is_rehearsal), _GRAPHS]),
        Check("DDP, FSDP2, one rank", 40, [*pytest, "tests/distributed/test_one_rank.py"]),
        Check("two gloo ranks", 40, two_ranks, env=launch.SETTINGS),
        Check("Accelerate", 35, [*pytest, "tests/integrations/test_accelerate.py"]),
        Check("Lightning", 45, [*pytest, "tests/integrations/test_lightning.py"]),
        Check(
            "Transformers", 45, [*pytest, "tests/integrations/test_transformers.py"], env=one_card
        ),
    ]


def _sanitizers(is_rehearsal: bool) -> list[Check]:
    selection = ["--timeout=0", "-m", "sanitized", "tests/device"]
    if is_rehearsal:
        return [Check("ASan and UBSan", 320, [*_emulated("sanitized"), *selection])]
    # initcheck has to see torch's kernels too, since they write what ours read.
    only_ours = ["--kernel-name", "kns=pymonitor"]
    tools = {"memcheck": [], "racecheck": only_ours, "synccheck": only_ours, "initcheck": []}
    can_run = Check(
        "compute-sanitizer",
        40,
        ["compute-sanitizer", "--error-exitcode", "1", sys.executable, "-c", _USE_CARD],
        expects=r"^(sum 2\.0)$",
        is_prerequisite=True,
        excuse="it cannot run even torch on this card, as in some sandboxes",
    )
    return [can_run] + [
        Check(
            tool,
            70,
            [
                *("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options),
                *(*_device_tests(is_rehearsal), *selection),
            ],
            # Inside one of the allocator's large blocks, an overrun would go unseen.
            env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )
        for tool, options in tools.items()
    ]


def _on_device(is_rehearsal: bool) -> list[str]:
    return [*_PYTEST, "-m", "on_device", *([] if is_rehearsal else ["--gpu"])]


def _device_tests(is_rehearsal: bool) -> list[str]:
    return _emulated("emulated") if is_rehearsal else [sys.executable, *_PYTEST, "--gpu"]


def _emulated(build: str) -> list[str]:
    return [sys.executable, "-m", "tests.gpu.emulate", build]
