"""Checks for maintainers."""
