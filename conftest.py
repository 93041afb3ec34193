"""In this checkout `pytest` runs the smoke suite, and `pytest tests` runs kvguard's own tests."""

pytest_plugins = ["pytester"]
