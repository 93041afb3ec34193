"""Cases, suite files and their expansion. Pure: no torch, no vLLM."""
