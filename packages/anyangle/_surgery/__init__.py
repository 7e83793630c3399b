"""Applying recipes to a host model, and taking them back."""
