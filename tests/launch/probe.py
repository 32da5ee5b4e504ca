"""Takes the place of each rank's Python, through torchrun's PYTHON_EXEC, and records how the rank was started.

It spares the tests of the launchers an import of Megatron in each rank. PROBE_FOLDER gets one file for each rank.
With PROBE_FAILS, that rank fails once all have started, and the others wait as they would in a collective.
With PROBE_WAITS, all ranks wait unless Slurm has restarted the job.
"""

import json
import os
import sys
import time
from pathlib import Path

folder, rank = Path(os.environ["PROBE_FOLDER"]), os.environ["RANK"]
record = {
    "arguments": sys.argv[1:],
    "cwd": os.getcwd(),
    "cpus": len(os.sched_getaffinity(0)),
    "pid": os.getpid(),
    "env": dict(os.environ),
}
print(f"rank {rank} has started", flush=True)
(folder / f"{rank}.part").write_text(json.dumps(record))
(folder / f"{rank}.part").rename(folder / f"{rank}.json")

if os.environ.get("PROBE_FAILS") == rank:
    while len(list(folder.glob("*.json"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.1)
    sys.exit("this rank has failed")
if "PROBE_FAILS" in os.environ or ("PROBE_WAITS" in os.environ and "SLURM_RESTART_COUNT" not in os.environ):
    time.sleep(900)
