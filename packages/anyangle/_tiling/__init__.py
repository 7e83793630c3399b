"""Running a model on images of any size, in tiles that lie alike at every turn."""
