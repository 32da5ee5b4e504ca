"""Parses the command line. A subcommand's module is imported only when it runs, so help appears at once."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ..errors import MMDataError


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mmdata", description="The data plugin for Megatron-Core.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train a tiny Megatron-Core model on 2 ranks, then resume it on 1")
    demo.add_argument("--recipe", metavar="FILE", help="what to train on (default: small generated Parquet files)")
    demo.add_argument("--images", action="store_true", help="with no recipe: generated shapes and their captions")
    demo.add_argument("--steps", type=int, metavar="N", help="default: 40; 100 for --images; 12 if steps are slow")

    index = commands.add_parser("index", help="build a recipe's index ahead of time")
    index.add_argument("recipe", metavar="RECIPE")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    try:
        return int(importlib.import_module(f".{options.command}", __package__).run(options))
    except MMDataError as error:
        print(f"mmdata: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
