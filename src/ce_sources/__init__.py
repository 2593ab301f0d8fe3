"""Sources of frames: image directories, GeoTIFFs and bags."""
