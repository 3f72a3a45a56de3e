"""Recording: adapters, row state and the trackers. Imports torch and numpy only."""
