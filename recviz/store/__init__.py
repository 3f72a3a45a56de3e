"""Runs on disk: the format, log directories, and the merging of ranks."""
