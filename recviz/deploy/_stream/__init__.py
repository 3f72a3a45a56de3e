"""Streams changed rows from a trainer to replicas, through a directory of numbered updates."""
