"""The same answers with no training run: from a log of ids, or from two checkpoints."""
