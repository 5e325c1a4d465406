"""Measures long runs, large models and large logs. Name some parts to run only those."""

import logging
import sys

from benchmarks.load import costs, fingerprints, long_run, reading, sharded, watching

PARTS = {
    "track": costs.tracking,
    "tensors": costs.many_tensors,
    "fsdp": sharded.fsdp_step,
    "run": watching.demo_step,
    "gpt2": costs.whole_training_step,
    "fingerprints": fingerprints.added_to_a_step,
    "million": long_run.million_steps,
    "reading": reading.million_rows,
}

logging.getLogger("pymonitor").setLevel(logging.CRITICAL)
for name in sys.argv[1:] or PARTS:
    for line in PARTS[name]():
        print(line, flush=True)
