"""Any trained detector, run on views of the image."""
