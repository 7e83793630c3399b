"""The feature map ensemble, and the views that it runs."""
