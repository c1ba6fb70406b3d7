"""Parsing a CSV file: its header and cells, its labels, and the files that it names."""
