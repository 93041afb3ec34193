"""The tiny models, and the reference that judges an engine."""
