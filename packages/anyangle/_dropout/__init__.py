"""Split dropout, and the tensor that carries its branches."""
