"""The schedule fuzzer."""
