"""The router: it scores the views of an image cheaply."""
