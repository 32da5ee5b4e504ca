"""Rows with fill-in-the-middle from a .bin/.idx pair of web text: the Loader, beside Megatron's GPTFIMDataset."""

import importlib.util
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
import web_text
from causal import LENGTH, ROWS, SAMPLES, batches_of
from measure import compare, rates
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.tokenizers import MegatronTokenizer

import megatron_mmdata as mm

DOCUMENTS = 4000
TOKENS = {part: f"<fim_{part}>" for part in ("prefix", "middle", "suffix", "pad")} | {"eod": "<|endoftext|>"}


def write_data(folder: Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", model_max_length=10**9)
    tokenizer.add_tokens(list(TOKENS.values()), special_tokens=True)
    tokenizer.save_pretrained(folder / "tokenizer")
    (pages, kind), builder = web_text.sample(), IndexedDatasetBuilder(f"{folder}/web.bin", np.uint16)
    for ids in tokenizer(list(itertools.islice(web_text.endless(pages), DOCUMENTS)))["input_ids"]:
        builder.add_document(torch.tensor([*ids, tokenizer.eos_token_id]), [len(ids) + 1])
    builder.finalize(f"{folder}/web.idx")
    return kind


def main() -> None:
    if not importlib.util.find_spec("megatron.training"):
        return print("Fill-in-the-middle is not measured: Megatron's dataset needs megatron-core 0.19 or later.")
    from megatron.training.datasets.fim_dataset import GPTFIMDataset, GPTFIMDatasetConfig

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        kind = write_data(folder := Path(name))
        tokenizer = MegatronTokenizer.from_pretrained(f"{folder}/tokenizer", {"library": "huggingface"})
        off = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask")
        config = GPTFIMDatasetConfig(
            random_seed=1,
            sequence_length=LENGTH,
            blend=([f"{folder}/web"], None),
            split="1,0,0",
            tokenizer=tokenizer,
            fim_rate=0.5,
            fim_spm_rate=0.5,
            fim_extra_tokens=TOKENS,
            **dict.fromkeys(off, False),
        )
        dataset = BlendedMegatronDatasetBuilder(GPTFIMDataset, [SAMPLES, 0, 0], lambda: True, config).build()[0]
        settings = {"seq_length": LENGTH, "tokenizer": "./tokenizer", "sources": [{"path": "web", "fim": True}]}
        loader = mm.Loader(mm.Recipe.from_dict(settings, folder=folder), micro_batch_size=ROWS, workers=2)
        ours, theirs = (batch.input_ids for batch in loader), (batch["tokens"] for batch in batches_of(dataset, 0))
        [middle] = tokenizer.tokenize(TOKENS["middle"])
        counts = [sum(int((next(each) == middle).sum()) for _ in range(40)) for each in (ours, theirs)]
        # Megatron also rearranges the two pieces of a document that it cuts at the end of a row.
        assert 0.7 < counts[0] / counts[1] < 1.1, f"the two rearrange unlike numbers of documents: {counts}"
        found = rates({"ours": lambda: next(loader).tokens / 1e6, "theirs": lambda: next(theirs).numel() / 1e6})
    compare(f"Fill-in-the-middle on {kind}", "M tokens/CPU-s", found["ours"], "`GPTFIMDataset`", found["theirs"])


if __name__ == "__main__":
    main()
