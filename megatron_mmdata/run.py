"""torchrun ... -m megatron_mmdata.run [--cpu [--gpu KIND]] SCRIPT [the script's flags]"""

import argparse
import os
import sys

from .errors import MMDataError
from .plugin.stand_ins.backends import GPUS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m megatron_mmdata.run",
        allow_abbrev=False,
        description="Runs a Megatron pretrain script, unmodified, with --dataset-provider and the --mmdata flags.",
    )
    parser.add_argument("--cpu", action="store_true", help="a dry run with no GPU, on stand-ins for CUDA")
    parser.add_argument("--gpu", choices=GPUS, default="h100", help="the GPU whose limits a dry run keeps to")
    parser.add_argument("script", help="such as Megatron-LM's pretrain_gpt.py")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the script's own, and ours")
    options = parser.parse_args()
    if not os.path.isfile(options.script):
        parser.error(f"{options.script} does not exist")
    sys.path.insert(0, os.path.dirname(os.path.abspath(options.script)))  # as `python SCRIPT` does

    try:
        from .plugin.stand_ins.trainer import stand_in_for_missing_engine, stand_in_for_trainer

        if options.cpu:
            stand_in_for_trainer(options.gpu)
        else:
            stand_in_for_missing_engine(options.gpu)
        from .plugin.runner import run_script

        run_script(options.script, options.flags)
    except MMDataError as error:
        sys.exit(f"megatron-mmdata: {error}")


if __name__ == "__main__":
    main()
