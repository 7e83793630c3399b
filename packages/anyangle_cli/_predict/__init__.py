"""`anyangle predict`: classes, masks or objects for any number of files."""
