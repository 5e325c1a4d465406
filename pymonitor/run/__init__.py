"""`pymonitor run`: watches a program that knows nothing of pymonitor."""
