"""Pure functions from a Run to plotly figures and pictures."""
