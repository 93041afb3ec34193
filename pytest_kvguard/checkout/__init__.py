"""Which vLLM is checked: the installed one, or a checkout's Python over its compiled files."""
