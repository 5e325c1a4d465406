"""What the checks of the loop are built on. Nothing here makes a finding."""
