"""Measuring what rotation does to a classifier or a segmenter."""
