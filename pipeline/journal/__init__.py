"""The journal: the only persistent state of a sweep."""
