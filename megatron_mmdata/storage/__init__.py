"""Bytes from local files and from URLs."""
