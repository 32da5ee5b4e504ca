"""`keep` fields with a value for each token. A token's values follow from its id, so any slot can be checked alone."""

import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
import torch
from media_support import write_tar
from record_support import write
from safetensors.torch import save as safetensors_bytes
from support import PAD, TESTS, X, numbered, one_pass, random_lengths, recipe_for, take, torchrun, write_parquet
from trainer_support import flags_for

import megatron_mmdata as mm
from megatron_mmdata.batch import broadcast
from megatron_mmdata.tokenize.base import as_array

TOKENIZER = {"vocab_size": 10_000, "pad_id": PAD, "mask_id": 4, "special_ids": [1, 2]}
DOCUMENTS = numbered(random_lengths(30, 40))
BOS, EOS = 2, 256
TEXTS = ["abcdefghijklmnopqrstuvwxyz0123456789"[n : n + 2 + 5 * n] for n in range(7)]


def top_k(ids):
    return [[token + 0.5, -token] for token in ids]


def real_tokens(batch):
    return batch.token_mask if batch.layout == "thd" else batch.attention_mask


def check(values, mask, ids, expected_mask):
    """Checks that exactly the expected slots have values, and that those are `top_k` of these ids."""
    expected = torch.stack([ids + 0.5, -ids], -1) * expected_mask[..., None]
    assert torch.equal(mask, expected_mask) and torch.equal(values, expected.to(values.dtype))


def check_batches(batches, has_value=real_tokens, name="v", ids="input_ids"):
    assert len({(batch.fields[name].dtype, batch.fields[name].shape[2:]) for batch in batches}) == 1
    for batch in batches:
        check(batch.fields[name], batch.field_masks[name], getattr(batch, ids), has_value(batch))


def recipe_of(folder, records, source=None, tokenizer=TOKENIZER, **keys):
    return recipe_for(write(folder, records), tokenizer, {"keep": ["v"], **(source or {})}, **{"seq_length": 16} | keys)


def with_values(documents):
    return [{"input_ids": ids, "v": top_k(ids)} for ids in documents]


@pytest.mark.parametrize(
    "keys",
    [
        {"overlong": "split"},
        {"overlong": "truncate", "pad": "tight"},
        {"packing": "concat", "layout": "bshd"},
        {"packing": "none", "layout": "bshd", "pad": "tight", "overlong": "split"},
    ],
)
def test_values_go_wherever_their_tokens_go(tmp_path, keys):
    documents = [[1, *ids, 2] for ids in DOCUMENTS]  # a document that is cut keeps its last special token
    recipe = recipe_of(tmp_path, with_values(documents), align=4 if "layout" not in keys else 1, **keys)
    check_batches(one_pass(recipe, micro_batch_size=7))  # which ends with filler rows
    for cp_rank in range(2):
        topology = mm.Topology(cp_rank=cp_rank, cp_size=2)
        sliced = take(recipe, 3, micro_batch_size=2, topology=topology)
        check_batches(sliced)
        wholes = take(recipe, 3, micro_batch_size=2, topology=topology, whole_rows=True)
        for batch, whole in zip(sliced, wholes, strict=True):
            _, inputs = mm.get_batch(external_batch=whole, style="hf", topology=topology, device="cpu")
            check(inputs["fields"]["v"], inputs["field_masks"]["v"], batch.input_ids, real_tokens(batch))

    by_label = recipe_of(tmp_path, with_values(documents), {"keep_per": {"v": "label"}}, **keys)
    check_batches(one_pass(by_label), lambda batch: (batch.labels != X) & (batch.input_ids != 2), ids="labels")
    without = recipe_for(recipe.sources[0].path[0], TOKENIZER, **{"seq_length": 16} | keys)
    for kept, plain in zip(take(by_label, 5), take(without, 5), strict=True):
        assert torch.equal(kept.input_ids, plain.input_ids) and torch.equal(kept.labels, plain.labels)


def test_arrays_keep_their_type_in_every_format(tmp_path):
    documents = numbered(random_lengths(9, 20))  # bfloat16 holds their values exactly
    column = pa.array(map(top_k, documents), pa.list_(pa.list_(pa.float32(), 2)))
    table = write_parquet(tmp_path / "a.parquet", input_ids=documents, v=column)
    batches = one_pass(recipe_for(table, TOKENIZER, {"keep": "v"}, seq_length=16))
    check_batches(batches)
    assert batches[0].fields["v"].dtype == torch.float32

    members = []
    for number, ids in enumerate(documents):
        np.save(file := io.BytesIO(), np.array([top_k(ids)], np.float16))  # with the model's batch axis
        tensors = {"a": torch.tensor(top_k(ids)).bfloat16(), "b": torch.tensor(ids).to(torch.uint16)}
        files = {"json": json.dumps({"input_ids": ids}), "npy": file.getvalue()}
        files["safetensors"] = safetensors_bytes(tensors | {"score": torch.tensor([number, 0.0])})
        members += [(f"{number}.{suffix}", data) for suffix, data in files.items()]
    source = {"text": "json.input_ids", "keep": ["npy", "safetensors"]}
    batches = one_pass(recipe_for(write_tar(tmp_path / "a.tar", members), TOKENIZER, source, seq_length=16))
    check_batches(batches, name="npy")
    for batch in batches:
        fields, masks = broadcast.decode(*broadcast.encode([batch.fields, batch.field_masks]))
        teacher = fields["safetensors"]
        check(teacher["a"], masks["safetensors"]["a"], batch.input_ids, batch.token_mask)
        assert (fields["npy"].dtype, teacher["a"].dtype) == (torch.float16, torch.bfloat16)
        assert teacher["b"].dtype == torch.int32 and torch.equal(teacher["b"].long(), batch.input_ids)
        assert teacher["score"][:, 0].tolist() == [int(name.rpartition(":")[2]) for name in batch.documents]


@pytest.mark.parametrize("keys", [{}, {"packing": "concat"}, {"source": {"chunk_length": 5}}])
@pytest.mark.parametrize(("head", "tail"), [([], []), ([BOS], []), ([BOS], [EOS])])
def test_values_may_lack_the_bos_and_eos_that_we_add(tmp_path, keys, head, tail):
    records = [{"text": text, "v": top_k([*head, *text.encode(), *tail])} for text in TEXTS]
    batches = one_pass(recipe_of(tmp_path, records, tokenizer="bytes", bos=BOS, **keys))
    lacking = torch.tensor(sorted({BOS, EOS} - {*head, *tail}))
    check_batches(batches, lambda batch: real_tokens(batch) & ~torch.isin(batch.input_ids, lacking))


@pytest.mark.parametrize("source", [{}, {"chunk_length": 6}])
def test_under_mlm_each_part_has_cls_and_sep(tmp_path, source):
    proteins = ["ACDEFGHIKLMNPQRSTVWY"[n:] * 2 for n in range(0, 20, 3)]
    records = [{"text": text, "v": [ord(letter) for letter in text]} for text in proteins]
    recipe = recipe_of(tmp_path, records, source, "protein", objective="mlm", overlong="split")
    ids, _ = mm.Stream(recipe).tokenizer.encode(as_array(proteins[:1]))
    letters = dict(zip(ids.tolist(), records[0]["v"], strict=True))
    for batch in one_pass(recipe):
        original = torch.where(batch.labels == X, batch.input_ids, batch.labels).flatten().tolist()
        assert batch.fields["v"].flatten().tolist() == [letters.get(token, 0) for token in original]


def test_values_that_are_shifted_or_begin_with_null(tmp_path):
    documents = [ids for ids in DOCUMENTS if len(ids) > 1]
    records = [{"input_ids": ids, "v": top_k(ids[1:]), "w": [None, *top_k(ids[1:])]} for ids in documents]
    batches = one_pass(recipe_of(tmp_path, records, {"keep": ["v", "w"], "keep_per": {"w": "label"}}))
    for name in "vw":
        check_batches(batches, lambda batch: batch.labels != X, name, "labels")


def test_values_of_an_answer_alone(tmp_path):
    records = [
        {"prompt": "Q" * (1 + n % 3), "completion": t[:9], "v": top_k(t[:9].encode())} for n, t in enumerate(TEXTS)
    ]
    batches = one_pass(recipe_of(tmp_path, records, tokenizer="bytes"))
    check_batches(batches, lambda batch: real_tokens(batch) & (batch.input_ids != ord("Q")) & (batch.input_ids != EOS))


def test_each_answer_of_a_pair_gets_its_own_values(tmp_path):
    records = []
    for n in range(1, 6):
        prompt, chosen, rejected = [9] * n, [*range(100, 100 + n)], [*range(200, 206 - n)]
        ids = {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        records.append(ids | {"v": top_k(prompt + chosen), "w": top_k(rejected)})
    batches = one_pass(recipe_of(tmp_path, records, {"keep": ["v", "w"]}, seq_length=40))
    check_batches(batches, lambda batch: torch.isin(batch.document_index, batch.pairs[:, 0]))
    check_batches(batches, lambda batch: batch.input_ids >= 200, "w")


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_values_of_stored_padding_are_removed_with_it(tmp_path, has_mask):
    records = []
    for n, ids in enumerate(DOCUMENTS[:12]):
        padded = ([PAD] * 2 * (n % 3) + ids + [PAD] * 50)[:50]
        records.append({"input_ids": padded, "v": top_k(padded)})
        if has_mask:  # and the record is a pack of two
            records[-1] |= {"attention_mask": [(token > 0) + (token > ids[len(ids) // 2]) for token in padded]}
    check_batches(one_pass(recipe_of(tmp_path, records, seq_length=64)))
    collated = mm.Collator(TOKENIZER, keep=["v"])(records)
    check(collated["fields"]["v"], collated["field_masks"]["v"], collated["input_ids"], collated.token_mask)


def test_a_blend_has_one_tensor_whatever_its_rows_have(tmp_path):
    whole_numbers = [{"input_ids": ids, "v": [[token, 0] for token in ids]} for ids in numbered([3, 4], 3000)]
    sources = [
        {"path": str(write(tmp_path / "a", with_values(DOCUMENTS[:4]))), "keep": "v"},
        {"path": str(write(tmp_path / "b", [{"input_ids": ids} for ids in numbered([9, 9, 9], 2000)]))},
        {"path": str(write(tmp_path / "c", [*whole_numbers, {"input_ids": [2100, 2101], "v": None}])), "keep": "v"},
    ]
    sources = [source | {"name": name} for source, name in zip(sources, "abc", strict=True)]
    recipe = recipe_for("", TOKENIZER, sources=sources, seq_length=16)
    excluded = next(name for batch in one_pass(recipe) for name in batch.documents if name.startswith("a/"))
    for batch in one_pass(recipe_for("", TOKENIZER, sources=sources, seq_length=16, exclude=[excluded])):
        ids, values = batch.input_ids, batch.fields["v"]
        assert (values.dtype, values.shape) == (torch.float64, (1, 16, 2))
        assert torch.equal(batch.field_masks["v"], (ids > 0) & (ids // 1000 != 2))
        assert torch.equal(values[..., 0].long(), ids * batch.field_masks["v"])

    sources[2]["path"] = str(write(tmp_path / "d", [{"input_ids": [5, 6], "v": 0.5}]))
    with pytest.raises(mm.RecipeError, match=r"'c' has .* each document, but source 'a' has .* shape \[2\]"):
        mm.Stream(recipe_for("", TOKENIZER, sources=sources))


def test_a_length_that_fits_by_chance(tmp_path):
    def fields_of(lengths, size, name="v", **source):
        records = [{"input_ids": ids, name: [0.5] * (size or len(ids) % 3 + 1)} for ids in numbered(lengths)]
        [batch] = one_pass(recipe_of(tmp_path, records, {"keep": name, **source}, seq_length=64))
        return batch.fields[name]

    assert fields_of([4, 4, 4, 7, 9], 4).shape == fields_of([4, 4, 7, 8, 9], 4, "logits").shape == (5, 4)
    assert sorted(map(len, fields_of([2, 7, 8, 9, 12], None))) == [1, 1, 2, 3, 3]
    with pytest.raises(mm.RecipeError, match=r"`keep_per: \{v: token\}` or `keep_per: \{v: document\}`"):
        fields_of([4, 4, 4], 4)
    assert fields_of([4] * 3, 4, keep_per={"v": "document"}).shape == fields_of([4] * 3, 4, "embedding").shape == (3, 4)
    assert (
        fields_of([4, 4, 4], 4, keep_per={"v": "token"}).shape == fields_of([4] * 3, 4, "advantages").shape == (1, 64)
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [(top_k([1, 2]), "2 values, which do not fit its 5 tokens"), ([[1.0]] * 5, r"shape [2]"), (0.5, "each token")],
)
def test_a_record_whose_values_do_not_fit_is_not_trained_on(tmp_path, caplog, values, cause):
    misfit = {"input_ids": [5001, 5002, 5003, 5004, 5005], "v": values}
    records = with_values(DOCUMENTS)
    with mm.Loader(recipe_of(tmp_path, [*records, misfit]), once=True, workers=0) as loader:
        batches = list(loader)
        assert loader.stats()["bad"] == 1 and cause in caplog.text and "line 31" in caplog.text
    check_batches(batches, lambda batch: real_tokens(batch) & (batch.input_ids < 5000))
    assert not any(batch.loss_mask[batch.input_ids > 5000].any() for batch in batches)
    with pytest.raises(mm.DataError, match="max_bad"):
        one_pass(recipe_of(tmp_path, [*records, misfit], max_bad=0))
    with pytest.raises(mm.DataError, match="Sample 30 of the batch"):
        mm.Collator(TOKENIZER, keep="v")([*records, misfit])


@pytest.mark.parametrize(
    ("values_of", "source", "message"),
    [
        (lambda text: [0.5] * (2 * len(text)), {}, "does not line up with the tokens"),
        (list, {}, "not numbers of one shape"),
        (lambda text: [0.5] * len(text), {"fim": {"prefix": 1, "middle": 2, "suffix": 3}}, "which `fim` changes"),
    ],
)
def test_values_that_cannot_follow_their_tokens_stop_the_start(tmp_path, values_of, source, message):
    records = [{"text": text, "logprobs": values_of(text)} for text in TEXTS]
    source = {"keep": "logprobs", **source}
    with pytest.raises(mm.RecipeError, match=message + r".*`keep_per: \{logprobs: document\}`"):
        mm.Stream(recipe_of(tmp_path, records, source, "bytes"))
    recipe = recipe_of(tmp_path, records, source | {"keep_per": {"logprobs": "document"}}, "bytes", seq_length=256)
    [batch] = one_pass(recipe)
    assert sorted(batch.fields["logprobs"], key=len) == [record["logprobs"] for record in records]


def test_a_declared_field_must_be_there(tmp_path):
    with pytest.raises(mm.RecipeError, match="no list or array by that name"):
        mm.Stream(recipe_of(tmp_path, [{"input_ids": [5, 6], "v": 1.0}], {"keep_per": {"v": "token"}}))


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_the_collator(layout):
    samples = [
        {"input_ids": ids, "v": torch.tensor(top_k(ids)).bfloat16(), "n": ids[0]} for ids in numbered([5, 30, 1])
    ]
    topology = mm.Topology(cp_rank=1, cp_size=2)
    collator = mm.Collator(TOKENIZER, layout=layout, seq_length=16, topology=topology, keep=["v", "n"])
    for some in (samples, samples[2:], [{"input_ids": [500, 501], "v": None, "n": 500}]):
        collated = collator(some)
        collator = pickle.loads(pickle.dumps(collator))
        arguments, inputs = mm.get_batch(external_batch=collated, topology=topology, device="cpu")
        ids = arguments["input_ids"]
        check(inputs["fields"]["v"], inputs["field_masks"]["v"], ids, (ids > 0) & (ids < 500))
        assert inputs["fields"]["v"].dtype == torch.bfloat16
        assert inputs["fields"]["n"].tolist() == [sample["n"] for sample in some]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["single", "external"])
def test_the_provider(tmp_path, kind):
    sources = [{"path": str(write(tmp_path / "kept", with_values(DOCUMENTS))), "keep": ["v"]}]
    args = flags_for(tmp_path, {"sources": sources, "split": {"valid": 0}}, dataloader_type=kind, mmdata_style="batch")
    data = mm.provider((8, 0, 0), args=args)[0]
    if kind == "single":
        data = iter(torch.utils.data.DataLoader(data, 2, num_workers=1, timeout=120))
    for _ in range(3):
        arguments, inputs = mm.get_batch(data, device="cpu")
        check(inputs["fields"]["v"], inputs["field_masks"]["v"], arguments["input_ids"], arguments["input_ids"] > 0)


@pytest.mark.launch
def test_broadcasting(tmp_path):
    sources = [{"path": str(write(tmp_path / "kept", with_values(DOCUMENTS))), "keep": ["v"]}]
    (tmp_path / "recipe.json").write_text(json.dumps({"seq_length": 16, "tokenizer": TOKENIZER, "sources": sources}))
    torchrun(2, TESTS / "ranks/token_values.py", tmp_path, fork=True, timeout=200)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for values, mask, ids in first + second:
        check(values, mask, ids, ids != PAD)
    assert first[0][2].shape == (1, 8) and not torch.equal(first[0][2], second[0][2])
