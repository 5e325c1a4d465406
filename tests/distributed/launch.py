"""Starts ranks on loopback."""

import sys

from tests.builds import ROOT, run


def torchrun(ranks, *arguments, env=(), cwd=ROOT):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    command = [*launcher, *address, *arguments]
    return run(command, env={**settings, **dict(env)}, cwd=cwd, timeout=280).stdout
