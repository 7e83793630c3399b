"""Converting a model in four steps: resolve, confirm, apply and record."""
