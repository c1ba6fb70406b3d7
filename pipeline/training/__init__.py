"""Training of one attempt of a trial: `fit`, which every rank runs, and its checkpoints."""
