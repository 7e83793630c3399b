"""Measuring what rotation does to a classifier."""
