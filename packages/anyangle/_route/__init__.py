"""View routing: score the views of an image cheaply, and run the model on the best."""
