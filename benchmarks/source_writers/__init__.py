"""One module for each data source, which writes the benchmark's images in that format."""
