"""Packed causal rows from a .bin/.idx pair: the Loader, and the provider behind a DataLoader, beside GPTDataset."""

import itertools
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from corpus import VOCAB_SIZE, web_lengths, write_pair
from measure import compare, cpu_with_workers, rates
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

import megatron_mmdata as mm

LENGTH, ROWS, SAMPLES = 4096, 8, 1_000_000


def their_dataset(prefix: Path) -> GPTDataset:
    """The plain one: no position resets and no attention mask, which would make it slower still."""
    tokenizer = Namespace(eod=VOCAB_SIZE - 1, pad=-1, vocab_size=VOCAB_SIZE, unique_identifiers={"class": "ids"})
    off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=LENGTH,
        blend=([str(prefix)], None),
        split="1,0,0",
        tokenizer=tokenizer,
        **dict.fromkeys(off, False),
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, [SAMPLES, 0, 0], lambda: True, config).build()[0]


def our_dataset(recipe: Path) -> Any:
    """As Megatron's pretrain_gpt.py gets it, packed."""
    flags = Namespace(
        mmdata_recipe=str(recipe),
        mmdata_style="gpt",
        dataloader_type="single",
        seq_length=LENGTH,
        micro_batch_size=ROWS,
        calculate_per_token_loss=True,
        dataloader_inter_document_masking=True,
    )
    return mm.provider([SAMPLES, 0, 0], args=flags)[0]


def batches_of(dataset: Any, workers: int) -> Iterator[Any]:
    sampler = [range(first, first + ROWS) for first in range(0, SAMPLES, ROWS)]
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, num_workers=workers)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def check_agreement(prefix: Path, recipe: mm.Recipe, theirs: GPTDataset) -> None:
    """The orders differ, so compare what an epoch holds."""
    stored = np.bincount(np.fromfile(f"{prefix}.bin", np.uint16), minlength=VOCAB_SIZE)
    ours = sum(
        np.bincount(b.input_ids[0], minlength=VOCAB_SIZE) for b in mm.Loader(recipe, once=True, micro_batch_size=256)
    )
    seen = np.bincount(torch.cat([theirs[row]["tokens"] for row in range(2000)]), minlength=VOCAB_SIZE)
    assert (ours[1:] == stored[1:]).all() and not seen[stored == 0].any() and seen.sum() == 2000 * LENGTH


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        prefix, path = Path(folder, "web"), Path(folder, "recipe.yaml")
        write_pair(prefix, web_lengths(200_000))
        path.write_text(f"{{seq_length: {LENGTH}, tokenizer: {{vocab_size: {VOCAB_SIZE}}}, sources: web}}")
        recipe, theirs, ours = mm.Recipe.load(path), their_dataset(prefix), our_dataset(path)
        check_agreement(prefix, recipe, theirs)

        loader = mm.Loader(recipe, micro_batch_size=ROWS, workers=2)
        work = {"loader": lambda: next(loader).tokens / 1e6}
        for (name, dataset), workers in itertools.product({"ours": ours, "theirs": theirs}.items(), (0, 2)):
            work[f"{name} {workers}"] = lambda it=batches_of(dataset, workers): next(it)["tokens"].numel() / 1e6  # noqa: B008
        found, unit = rates(work, clock=cpu_with_workers), "M tokens/CPU-s"
        work.clear()
    compare("Packed causal rows from `.bin/.idx`", unit, found["loader"], "`GPTDataset`", found["theirs 0"])
    for workers in (0, 2):
        name = f"The same through `--dataloader-type single`, {workers} workers"
        compare(name, unit, found[f"ours {workers}"], "`GPTDataset`", found[f"theirs {workers}"])


if __name__ == "__main__":
    main()
