"""Framing, and the request and reply types. No I/O."""
