"""The training loop, which the `train` command and the reproductions of the papers share."""
