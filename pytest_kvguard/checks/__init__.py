"""Pure functions from plain data to findings."""
