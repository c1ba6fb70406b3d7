"""Local copies of S3 objects and of zip members, which any source can then read."""
