"""Which lines of vLLM's KV code a suite executes."""
