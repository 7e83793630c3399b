"""Geometry: views, and where they take pixels, cells and points."""
