"""A detector's objects as a kind of value, and their merging as a reduction."""
