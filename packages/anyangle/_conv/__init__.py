"""Rotate- and flip-pooling convolutions."""
