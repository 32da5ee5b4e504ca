"""Memory, threads and open files over 100,000 micro-batches, and memory while indexing a 1 GB row group."""

import io
import multiprocessing
import os
import tarfile
import tempfile
import threading

import numpy as np
import PIL.Image
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from measure import table

import megatron_mmdata as mm


def soak(folder: str) -> None:
    with tarfile.open(f"{folder}/pictures.tar", "w") as archive:
        for number in range(500):
            jpeg = io.BytesIO()
            PIL.Image.new("RGB", (40, 30), number % 256).save(jpeg, "JPEG")
            for suffix, data in {"jpg": jpeg.getvalue(), "txt": b"a caption " * 20}.items():
                member = tarfile.TarInfo(f"{number}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    sources = [{"path": "synthetic:text", "weight": 0.9}, {"path": "pictures.tar", "weight": 0.1}]
    settings = {"seq_length": 512, "tokenizer": "bytes", "sources": sources, "image": {"size": 16, "tokens": 4}}
    rows = []
    with mm.Loader(mm.Recipe.from_dict(settings, folder=folder), micro_batch_size=2, workers=2) as loader:
        for count in range(1, 100_001):
            next(loader)
            if count in (10_000, 25_000, 50_000, 100_000):
                now = psutil.Process()
                rows.append(
                    [f"{count:,}", f"{now.memory_info().rss / 1e6:.1f} MB", f"{now.num_threads()}", f"{now.num_fds()}"]
                )
    table("A long run of text and pictures", ["micro-batches", "resident", "threads", "open files"], rows)


def write_row_group(path: str) -> None:
    rows, length = 500_000, 2000
    text = np.random.default_rng(0).integers(97, 123, rows * length, np.uint8)
    column = pa.LargeStringArray.from_buffers(rows, pa.py_buffer(np.arange(rows + 1) * length), pa.py_buffer(text))
    pq.write_table(pa.table({"text": column}), path, row_group_size=rows, compression="none", use_dictionary=False)


def index(folder: str) -> None:
    recipe = mm.Recipe.from_dict({"seq_length": 4096, "tokenizer": "bytes", "sources": "big.parquet"}, folder=folder)
    open_stream, process, done = mm.Stream, psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    open_stream(recipe)
    done.set()
    size, peak = os.path.getsize(f"{folder}/big.parquet") / 1e9, (max(sizes) - sizes[0]) / 1e6
    table("Indexing Parquet", ["one row group of", "memory above the imports"], [[f"{size:.2f} GB", f"{peak:.0f} MB"]])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for step, argument in ((write_row_group, f"{folder}/big.parquet"), (index, folder), (soak, folder)):
            child = multiprocessing.get_context("spawn").Process(target=step, args=(argument,))
            child.start()
            child.join()
            assert child.exitcode == 0


if __name__ == "__main__":
    main()
