"""Finding out by running: where each output's axes are, and whether a model is exact."""
