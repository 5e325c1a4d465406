"""What the checks of the batches are built on. Nothing here makes a finding."""
