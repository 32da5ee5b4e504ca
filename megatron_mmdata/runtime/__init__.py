"""This package deals with the process that we run in: its launcher, its threads, its progress and the user's code."""
