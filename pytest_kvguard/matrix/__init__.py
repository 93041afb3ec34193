"""Cases, suite files and their expansion. It imports neither torch nor vLLM."""
