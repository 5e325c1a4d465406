"""The checks that read the recorded steps. See Note [One engine] and Note [A check is one file]."""
