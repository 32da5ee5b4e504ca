"""A pinned case: a recipe, the way in which a Loader reads it, and what is observed of its batches.

This uses the public API alone, so that it runs on any version.
"""

import hashlib
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

import megatron_mmdata as mm

TENSORS = ("input_ids", "labels", "loss_mask", "position_ids", "cu_seqlens", "cu_seqlens_padded", "attention_mask")
TENSORS += ("token_mask", "document_index", "pairs")
STARTS = (0, 40, 1000)


@dataclass(frozen=True)
class Case:
    settings: dict
    tolerance: float = 1e-5
    """The tolerance applies to media of floats. All else is exact."""
    split: str = "train"
    starts: tuple = STARTS
    """Rows are pinned from each of these values of `consumed`."""
    batches: int | None = 4
    """So many batches are observed from each start, or all of them if it is None."""
    saved_at: int = 40
    saved_after: int = 0
    """The state is that of a Loader which started at the row `saved_at`, and then gave `saved_after` batches."""
    loader: dict = field(default_factory=dict)
    on_demand: bool = False
    """Whether blocks are indexed only when a row needs them, so that the stored index is incomplete."""
    needs_processor: bool = False

    def recipe(self, data, index):
        settings = {"seq_length": 64, "tokenizer": "bytes", "index_dir": str(index), **self.settings}
        return mm.Recipe.from_dict(settings, folder=data)

    def open(self, recipe, **start):
        source = mm.Stream(recipe, indexing="on_demand") if self.on_demand else recipe
        return mm.Loader(source, split=self.split, micro_batch_size=2, workers=0, **self.loader, **start)

    def observe(self, loader):
        """Returns a digest of each part of the next batches, and apart from them the values of float media."""
        digests, floats = {}, {}
        with loader:
            for batch in islice(loader, self.batches):
                for name, array in arrays_of(batch).items():
                    digest = digests.setdefault(name, hashlib.sha256())
                    digest.update(f"{array.dtype} {array.shape}".encode())
                    if name in batch.media and array.dtype.kind == "f":
                        floats[name] = np.append(floats.get(name, np.empty(0, np.float32)), array)
                    else:
                        digest.update(array.tobytes())
        return {name: digest.hexdigest()[:12] for name, digest in digests.items()}, floats


def arrays_of(batch):
    """Returns all that a batch holds, as arrays by name. The first release's batches have fewer attributes."""
    tensors = {name: getattr(batch, name, None) for name in TENSORS} | batch.media
    arrays = {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}
    arrays["rows"] = np.array([*batch.rows, batch.max_seqlen, batch.tokens])
    if hasattr(batch, "documents"):
        arrays["documents"] = np.array(described(batch.documents))
        arrays["fields"] = np.array(described(batch.fields))
    return arrays


def described(value):
    """Returns a text that has the whole of a nested value, with the types of its tensors."""
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {value.tolist()}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {described(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(described, value)) + "]"
    return ascii(value)
