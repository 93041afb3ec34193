"""What the benchmarks that edit vLLM share."""
