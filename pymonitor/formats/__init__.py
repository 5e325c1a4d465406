"""Every file that pymonitor writes, with its reader and version, and other programs' logs."""
