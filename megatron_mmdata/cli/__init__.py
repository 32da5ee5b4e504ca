"""The `mmdata` command: one module for each subcommand.

A module's `report` gives what `--json` prints, and its `lines` turns that into text.
"""
