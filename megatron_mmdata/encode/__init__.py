"""Tokenizes Examples into Documents, which the index stores."""
