"""The one pipeline: choose views, run the host on them, reverse each output, and reduce."""
