"""The recipe and the topology: frozen, and valid however they were made."""
