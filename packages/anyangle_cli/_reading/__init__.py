"""Users' files as data: rasters and their bands, masks, tables of labels, and annotated objects."""
