"""How each kind of input and output turns."""
