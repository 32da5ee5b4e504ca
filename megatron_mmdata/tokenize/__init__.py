"""Tokenizers: text in, token ids out, and which tokens lie in given spans of the text."""
