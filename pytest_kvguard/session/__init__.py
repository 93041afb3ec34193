"""What kvguard does inside pytest once it is in use."""
