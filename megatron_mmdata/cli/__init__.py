"""The `mmdata` command: one module for each subcommand."""
