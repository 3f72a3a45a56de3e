"""The live dashboard and its refresh policy."""
