"""What was recorded, and the queries on it. Never imports torch."""
