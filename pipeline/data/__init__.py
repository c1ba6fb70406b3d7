"""From data sources to snapshots, splits, manifests and batches."""
