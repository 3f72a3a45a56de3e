"""From ids to per-row counts and the Summary, on the host. Nothing here imports torch."""
