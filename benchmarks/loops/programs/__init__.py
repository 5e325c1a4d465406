"""The programs, filed under the check that they test. Importing a file registers its own."""

from benchmarks.loops.programs import (  # noqa: F401
    architectures,
    eval_mode,
    loss_broadcast,
    lost_updates,
    lr_schedule,
    no_gradient,
    not_in_optimizer,
    repeated_data,
    replica_drift,
    stale_gradients,
    wrong_loss_input,
)
