"""A small corpus whose `map` notes which process indexes each record, and can dawdle, stop or die at one."""

import json
from collections import defaultdict

import psutil

NOTING_MAP = """
import os, signal, time

def note(record):
    folder, text = os.path.dirname(__file__), record["text"]
    with open(f"{folder}/seen", "a") as seen:
        print(os.getpid(), text, file=seen)
    time.sleep(float(os.environ.get("SECONDS_A_RECORD", 0)) + record.get("seconds", 0))
    if record.get("trap"):
        try:
            os.rename(f"{folder}/armed", f"{folder}/sprung")  # Only one process can.
        except FileNotFoundError:
            return record
        with open(f"{folder}/sprung") as sprung:
            os.kill(os.getpid(), getattr(signal, sprung.read()))
    return record
"""


class Corpus:
    def __init__(self, folder, files=12, **keys):
        self.folder = folder
        self.texts = [f"text {file} {row}" for file in range(files) for row in range(3)]
        (folder / "data").mkdir()
        for file in range(files):
            self.write(file, trap=file == files // 2)
        (folder / "noting.py").write_text(NOTING_MAP)
        self.settings = {"seq_length": 24, "tokenizer": "bytes", "sources": [{"path": "data", "map": "noting:note"}]}
        self.recipe = folder / "recipe.yaml"
        self.recipe.write_text(json.dumps(self.settings | keys))

    def write(self, file, **of_last_record):
        records = [{"text": f"text {file} {row}"} for row in range(3)]
        records[-1].update(of_last_record)
        (self.folder / "data" / f"{file:03}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))

    def arm(self, signal):
        """The first process that comes to the middle of the corpus sends itself this signal."""
        (self.folder / "armed").write_text(signal)

    def has_sprung(self):
        return (self.folder / "sprung").exists()

    def take_notes(self):
        """Returns the texts that each process has mapped since the last call."""
        seen = defaultdict(list)
        for line in (self.folder / "seen").read_text().splitlines():
            pid, _, text = line.partition(" ")
            seen[int(pid)].append(text)
        (self.folder / "seen").unlink()
        return seen


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def helpers(of=None):
    """Returns the helper processes below a process, by default this one."""
    found = []
    for child in psutil.Process(of).children(recursive=True):
        try:
            if "runtime.helpers import serve" in " ".join(child.cmdline()):
                found.append(child)
        except psutil.NoSuchProcess:
            pass
    return found
