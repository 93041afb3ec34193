"""GSM8K: its data, lm-eval, baselines and the statistical gate."""
