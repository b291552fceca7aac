"""Audit logs for people to read. All text in a log may be the sandbox's, and stays text."""
