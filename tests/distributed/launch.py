"""Starts ranks on loopback."""

import sys

from tests.builds import ROOT, run

SETTINGS = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}


def command(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [*launcher, *address, *arguments]


def torchrun(ranks, *arguments, env=(), cwd=ROOT, timeout=280):
    env = {**SETTINGS, "PYTHONPATH": str(ROOT), **dict(env)}
    return run(command(ranks, *arguments), env=env, cwd=cwd, timeout=timeout).stdout
