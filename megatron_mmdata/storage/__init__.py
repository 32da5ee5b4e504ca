"""Bytes from paths, URLs and the Hub, with retries, a cache of samples, and files that appear whole."""
