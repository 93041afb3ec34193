"""Runs the virtual GPU's stand-ins beside the real things, on the same inputs.

This package runs in pytest's process, and imports no torch. The children's side is `inside/conformance/`.
"""
