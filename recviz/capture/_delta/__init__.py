"""The delta tracker: which rows changed since each consumer last asked."""
