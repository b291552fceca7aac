"""Adapters for evaluation harnesses, on the public API alone."""
