"""What the tests share: making data, reading batches back, and launching ranks."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tarfile
import tempfile
from itertools import islice, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from ranks import forked

import megatron_mmdata as mm

TESTS = Path(__file__).parent
ROOT = TESTS.parent
PAD, X = 0, -100
TENSORS = ("input_ids", "labels", "loss_mask", "position_ids", "cu_seqlens", "cu_seqlens_padded")
TENSORS += ("attention_mask", "token_mask", "document_index", "pairs")


def write_parquet(path, values=None, *, options=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"text": values}), path, **(options or {}))
    return path


def write_bin(prefix, documents, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        builder.add_document(document, [len(document) // 2, len(document) - len(document) // 2])
    builder.finalize(f"{prefix}.idx")


def unpack(path, folder):
    """With the files' times, which are part of an index file's name."""
    with tarfile.open(path) as archive:
        for member in archive:
            (target := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(archive.extractfile(member).read())
            os.utime(target, (member.mtime, member.mtime))
    return folder


def numbered(lengths, first=10):
    """Documents in which no id comes twice, so that each token can be traced."""
    documents = []
    for length in lengths:
        documents.append(list(range(first, first + length)))
        first += length
    return documents


def random_lengths(count, longest, seed=0):
    rng = random.Random(seed)
    return [rng.randint(1, longest) for _ in range(count)]


def ids_settings(folder, documents, *, shards=1, **keys):
    for number in range(shards):
        part = pa.array(documents[number::shards], pa.list_(pa.int64()))
        write_parquet(folder / "ids" / f"{number:04}.parquet", ids=part)
    tokenizer = {"vocab_size": 2**20, "pad_id": PAD, "mask_id": 4, "special_ids": [1, 2]}
    return {"seq_length": 16, "tokenizer": tokenizer, "sources": [{"path": "ids"}], **keys}


def ids_recipe(folder, documents, **keys):
    return mm.Recipe.from_dict(ids_settings(folder, documents, **keys), folder=folder)


def recipe_for(path, tokenizer="bytes", source=None, **keys):
    settings = {"seq_length": 64, "tokenizer": tokenizer, "sources": [{"path": str(path), **(source or {})}], **keys}
    return mm.Recipe.from_dict(settings)


def take(recipe, count, **options):
    with mm.Loader(recipe, **{"workers": 0, **options}) as loader:
        return list(islice(loader, count))


def one_pass(recipe, **options):
    return take(recipe, None, once=True, **options)


def segments(batch, field="input_ids", pad=None):
    """The real part of each segment of an unsliced batch, without the segments that cover unused slots."""
    ids, values = batch.input_ids.flatten().tolist(), getattr(batch, field).flatten().tolist()
    starts, lengths = batch.cu_seqlens_padded.tolist(), batch.cu_seqlens.diff().tolist()
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
    return [values[span] for span in spans if set(ids[span]) != {PAD if pad is None else pad}]


def documents_of(recipe, split="train"):
    """Every document of a split, sorted, with MLM's masking undone."""
    pad, found = mm.Stream(recipe, split).tokenizer.vocabulary.pad_id, []
    for batch in one_pass(recipe, split=split):
        for ids, labels in zip(segments(batch, pad=pad), segments(batch, "labels", pad), strict=True):
            restore = recipe.objective == "mlm"
            found.append([label if restore and label != X else token for token, label in zip(ids, labels, strict=True)])
    return sorted(found)


def texts_of(recipe, split="train"):
    return sorted(bytes(document[:-1]).decode() for document in documents_of(recipe, split))


def zigzag(values, starts, cp_rank, cp_size):
    """A cp rank's share of a flat list, written from the definition."""
    taken = []
    for start, end in pairwise(starts):
        size = (end - start) // (2 * cp_size)
        for chunk in (cp_rank, 2 * cp_size - 1 - cp_rank):
            taken += values[start + chunk * size : start + (chunk + 1) * size]
    return taken


def assert_same(left, right):
    assert (left.rows, left.max_seqlen, left.media.keys()) == (right.rows, right.max_seqlen, right.media.keys())
    pairs = [(getattr(left, name), getattr(right, name)) for name in TENSORS]
    for one, other in pairs + [(left.media[name], right.media[name]) for name in left.media]:
        assert one is other is None or (one.dtype == other.dtype and torch.equal(one.cpu(), other.cpu()))


def free_port():
    """Returns a port below the range of outgoing connections, which could take it before its server does."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def run(command, *, timeout=500, env=None, cwd=None, check=True):
    """Returns all output. On a time-out it ends the process, and torchrun ends its ranks."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(
        list(map(str, command)), env=_environment(env), cwd=cwd, start_new_session=True, **options
    ) as child:
        try:
            output = child.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGTERM)
            raise AssertionError(f"no end after {timeout} s:\n{child.communicate(timeout=60)[0][-6000:]}") from None
    return _checked(output, child.returncode, check)


def _environment(more):
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path[1:]]), **(more or {})}


def _checked(output, status, check):
    failure = re.search(r"(?m)^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b.*(\n.*){0,8}", output)
    assert (status == 0) == check, output[: failure.end() if failure else None][-3000:]
    return output


def torchrun(ranks, *command, fork=False, timeout=500, env=None, cwd=None, check=True):
    flags = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    if not fork:
        command = [sys.executable, "-m", "torch.distributed.run", *flags, *command]
        return run(command, timeout=timeout, env=env, cwd=cwd, check=check)
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        process = forked.start(flags, command, _environment(env), cwd, log.name)
        try:
            process.join(timeout)
            assert not process.is_alive(), f"no end after {timeout} s:\n{log.read()[-6000:]}"
        finally:
            process.terminate()
            process.join(60)
        return _checked(log.read(), process.exitcode, check)
