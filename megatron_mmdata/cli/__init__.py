"""The `mmdata` command, with one module for each subcommand.

Such a module has `SUMMARY` and `EXAMPLES` for the help, `add_arguments(parser)`, and `run(options)`, which returns
the exit status. It is listed in `main.COMMANDS`. Help must appear at once and torch takes seconds to load, so these
modules import the rest of the package inside their functions.
"""
