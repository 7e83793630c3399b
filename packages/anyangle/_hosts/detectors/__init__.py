"""How each host's detectors are called, and how they give their objects."""
