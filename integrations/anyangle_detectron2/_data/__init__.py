"""Data sets given by path, and the way from their records to a model's inputs."""
