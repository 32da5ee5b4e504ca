"""With no recipe, Megatron's data flags mean what they mean to `GPTDataset`, which is the reference here."""

import argparse
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from plan_support import shrink_blocks
from support import X, documents_of, ids_recipe, numbered, one_pass, random_lengths, take, texts_of, zigzag
from tokenizer_support import trained_sentencepiece
from trainer_support import OURS, TINY, losses_in, train

import megatron_mmdata as mm
from megatron_mmdata.plugin import flags as data_flags
from megatron_mmdata.plugin import flags as flag_recipe
from megatron_mmdata.plugin.flags import recipe_of
from megatron_mmdata.plugin.job import Job
from megatron_mmdata.stream.fingerprint import saved_fingerprint

pytestmark = pytest.mark.megatron
SPLITS = ("train", "valid", "test")
SEQ_LENGTH, VOCAB_SIZE = 16, 5000
SWITCHES = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss")
GPT_ROWS = {"layout": "bshd", "packing": "concat", "reset_position_ids": False, "eod_mask_loss": False}


@pytest.fixture(scope="module")
def tokenizer():
    from megatron.core.tokenizers import MegatronTokenizer
    from megatron.core.tokenizers.text.text_tokenizer import TOKENIZER_MAPPING_LIBRARIES

    library = "null" if "null" in TOKENIZER_MAPPING_LIBRARIES else "null-text"
    return MegatronTokenizer.from_pretrained(metadata_path={"library": library}, vocab_size=VOCAB_SIZE)


def write_sequences(prefix, documents):
    """Writes a .bin/.idx pair. Each document is a list of sequences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for sequences in documents:
        builder.add_document(list(itertools.chain(*sequences)), list(map(len, sequences)))
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def gpt_datasets(tokenizer, data_path, split, seq_length=1, **flags):
    """Returns Megatron's own GPTDatasets: for each split, one for each path."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=seq_length,
        blend=get_blend_from_list(data_path),
        split=split,
        tokenizer=tokenizer,
        **dict.fromkeys(SWITCHES, False) | flags,
    )
    built = BlendedMegatronDatasetBuilder(GPTDataset, [4, 4, 4], lambda: True, config).build()
    return [[] if each is None else getattr(each, "datasets", [each]) for each in built]


def sequences_in(datasets):
    return sorted(each.dataset[int(index)].tolist() for each in datasets for index in each.indices)


def flags_of(**flags):
    args = mm.add_arguments(argparse.ArgumentParser()).parse_args([])
    vars(args).update({"seq_length": SEQ_LENGTH, "vocab_size": VOCAB_SIZE + 1, "dataloader_type": "single"} | flags)
    return args


def recipe_from(saved=None, **flags):
    return recipe_of(Job.from_args(flags_of(**flags)), saved=saved)


def ids_in(recipe, split):
    return sorted(itertools.chain(*documents_of(recipe, split)))


@pytest.mark.parametrize(
    ("split", "counts"),
    [
        ("90,10,0", [98]),
        ("90,10", [25, 35, 45]),  # each cut lies half-way between two documents
        ("8,1,1", [25, 57]),
        ("3/2/2", [40, 11]),
        ("0.7,0.2,0.1", [25, 35, 45]),  # these do not add up to 1 in floating point
        ("10,0,90", [25, 35]),
        ("100,0,0", [9]),
        ("969, 30, 1", [1500]),  # the trainer's default
    ],
)
def test_split_holds_out_what_gpt_dataset_holds_out(tmp_path, tokenizer, split, counts):
    data_path, documents = [], iter(numbered([2] * sum(counts)))
    for number, count in enumerate(counts):
        own = [[next(documents)] for _ in range(count)]
        own[2:2] = [[]] * 3  # preprocess_data.py writes an empty text as a document of no sequences
        data_path += [str(number + 1)] * (len(counts) > 1) + [write_sequences(tmp_path / f"part{number}", own)]
    recipe = recipe_from(data_path=data_path, split=split)
    for name, datasets in zip(SPLITS, gpt_datasets(tokenizer, data_path, split), strict=True):
        assert (documents_of(recipe, name) if recipe.sources_of(name) else []) == sequences_in(datasets)


@pytest.mark.parametrize("kind", data_flags.SENTENCEPIECE_TYPES)
def test_a_sentencepiece_model_reads_text_as_megatron_does_and_leaves_ids_alone(tmp_path, kind):
    from megatron.core.tokenizers.text.libraries.sentencepiece_tokenizer import SentencePieceTokenizer

    model = str(trained_sentencepiece(tmp_path, model_type="bpe"))
    theirs = SentencePieceTokenizer(model)
    flags = {"tokenizer_type": kind, "tokenizer_model": model, "seq_length": 32}
    texts = [" Two  spaces </s> too", "a line\nand another"]
    (tmp_path / "web.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    of_text = recipe_from(data_path=[str(tmp_path / "web.jsonl")], **flags)
    assert sorted(documents_of(of_text, "train")) == sorted([*theirs.text_to_ids(t), theirs.eos_id] for t in texts)

    as_ids = recipe_from(data_path=[write_sequences(tmp_path / "web", [[[5, 2, 2, 6]]] * 99)], **flags)
    assert as_ids.tokenizer.vocab_size == VOCAB_SIZE + 1
    for recipe in (as_ids, of_text):  # A resumed run keeps its kind of tokenizer, whatever its files are called.
        saved = saved_fingerprint(state_of(recipe))
        assert recipe_from(saved, data_path=["web.parquet"], **flags).tokenizer == recipe.tokenizer


def test_every_cut_is_rounded_as_megatron_rounds_it():
    from megatron.core.datasets import blended_megatron_dataset_config as theirs

    rng = random.Random(0)
    for _ in range(300):
        text = ",".join(str(rng.randint(1, 99) / rng.choice([1, 10, 100])) for _ in SPLITS)
        split = recipe_from(data_path=["a"], split=text).split
        trained, valid, _ = theirs.convert_split_vector_to_split_matrix(theirs.parse_and_normalize_split(text))
        assert (split.bounds_of("train"), split.bounds_of("valid")) == (trained, valid), text


@pytest.mark.parametrize(("split", "parted"), [("50,50", 0), ("53,47", 1)])
def test_split_counts_sequences_and_holds_out_a_parted_document_whole(tmp_path, tokenizer, split, parted):
    sequences = numbered([2] * 40)
    documents = [sequences[first : first + 4] for first in range(0, 24, 4)] + [[each] for each in sequences[24:]]
    data_path = [write_sequences(tmp_path / "sentences", documents)]
    trained, valid, _ = map(sequences_in, gpt_datasets(tokenizer, data_path, split))
    kept = len(trained) - parted
    recipe = recipe_from(data_path=data_path, split=split)
    assert ids_in(recipe, "train") == list(itertools.chain(*trained[:kept]))
    assert ids_in(recipe, "valid") == list(itertools.chain(*trained[kept:], *valid))


def test_a_range_runs_through_all_files_of_raw_text(tmp_path, tokenizer, monkeypatch, capsys):
    from megatron_mmdata.cli.main import main

    shrink_blocks(monkeypatch, window_segments=8192)  # so that the source would be indexed block by block
    texts = ["" if number % 7 == 3 else f"text {number:03}" for number in range(96)]
    for first in range(0, 96, 8):
        lines = [json.dumps({"text": texts[n], "n": n}) + "\n" for n in range(first, first + 8)]
        (tmp_path / f"web-{first:02}.jsonl").write_text("".join(lines))
    prepared = write_sequences(tmp_path / "prepared", [[[*text.encode(), 256]] if text else [] for text in texts])
    settings = {"seq_length": 16, "tokenizer": "bytes", "split": {"valid": 0.2, "test": 0.1, "by": "range"}}
    (tmp_path / "r.json").write_text(json.dumps(settings | {"sources": "web-*.jsonl"}))
    recipe = mm.Recipe.load(tmp_path / "r.json")
    source = {"path": "web-*.jsonl", "where": [["n", ">=", 40]]}
    filtered = mm.Recipe.from_dict(settings | {"sources": [source]}, folder=tmp_path)
    first_rows = [batch.input_ids.tolist() for batch in take(recipe, 140)]

    expected = dict(zip(SPLITS, map(sequences_in, gpt_datasets(tokenizer, [prepared], "70,20,10")), strict=True))
    assert sorted(row[0][:9] for row in first_rows[: len(expected["train"])]) == expected["train"]
    for name in SPLITS:
        assert documents_of(recipe, name) == expected[name]
        assert texts_of(filtered, name) == [text for text in texts_of(recipe, name) if text >= "text 040"]
    main(["info", str(tmp_path / "r.json"), "--json"])
    [reported] = json.loads(capsys.readouterr().out)["sources"]
    assert [reported["splits"][name]["documents"] for name in SPLITS] == [len(expected[name]) for name in SPLITS]


def test_a_range_counts_every_chat_and_keeps_pairs_together(tmp_path):
    pairs = [{"prompt": f"q{number}", "chosen": "yes", "rejected": "no"} for number in range(10)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    settings = {"seq_length": 32, "tokenizer": "bytes", "sources": "pairs.jsonl"}
    recipe = mm.Recipe.from_dict(settings | {"split": {"valid": 0.2, "by": "range"}}, folder=tmp_path)
    assert texts_of(recipe, "valid") == ["q8no", "q8yes", "q9no", "q9yes"]
    assert len(texts_of(recipe, "train")) == 16


def gpt_datasets_sample(dataset, text, lengths):
    """Returns what GPTDataset makes of a sample that has these tokens, from documents of these lengths."""
    width = len(type(dataset)._query_document_sample_shuffle_indices(dataset, 0))  # 0.16 returns no lengths
    dataset._query_document_sample_shuffle_indices = lambda _: (np.array(text), None, list(lengths))[:width]
    return dataset[0]


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "inter_document_masking"])
@pytest.mark.parametrize("has_tokenizer", [True, False], ids=["trainer", "own_loop"])
def test_rows_are_those_of_gpt_dataset_under_all_switches(tmp_path, tokenizer, monkeypatch, packed, has_tokenizer):
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

    eod = tokenizer.eod
    documents = [[*each, eod] for each in numbered([*random_lengths(60, 6), 15, 31, 40])]
    if has_tokenizer:  # Megatron goes by the id, wherever that is
        monkeypatch.setattr(flag_recipe, "trainer_tokenizer", lambda: tokenizer)
        documents += [[1000, 1001, eod, 1002, eod, 1003, eod], [1010, 1011], [1020], [1030, 1031, 1032]]
    data_path = [write_sequences(tmp_path / "web", [[each] for each in documents])]
    can_pack = packed and hasattr(GPTDatasetConfig, "inter_document_masking")
    ends_at_a_document = 0
    for switches in itertools.product([False, True], repeat=3):
        flags = dict(zip(SWITCHES, switches, strict=True))
        theirs = flags | ({"inter_document_masking": True} if can_pack else {})
        [reference], _, _ = gpt_datasets(tokenizer, data_path, "100", SEQ_LENGTH, **theirs)
        flags |= {"dataloader_inter_document_masking": packed, "create_attention_mask_in_dataloader": not packed}
        args = flags_of(data_path=data_path, split="100", **flags)
        dataset, _, _ = mm.provider((40, 0, 0), args=args)
        stream = mm.Stream(recipe_of(Job.from_args(args)))
        for number in range(40):
            row, parts = dataset[number], stream.reader.segments([number])
            text = [token for each in parts for token in documents[each.document][each.start :][: each.length]]
            real, lengths = len(text), [each.length for each in parts]
            following = documents[parts[-1].document][parts[-1].start + parts[-1].length :][:1]
            if not following:  # which document comes next is up to the shuffle
                ends_at_a_document += real == SEQ_LENGTH
                following = [row["labels"][real - 1].item()]
                assert following[0] in {each[0] for each in documents} or row["loss_mask"][real - 1] == 0
            text += following + [1] * (SEQ_LENGTH - real)
            expected = gpt_datasets_sample(reference, text, [*lengths, SEQ_LENGTH + 1 - real])

            assert row["tokens"][:real].tolist() == expected["tokens"][:real].tolist()
            assert row["loss_mask"].tolist() == expected["loss_mask"][:real].tolist() + [0] * (SEQ_LENGTH - real)
            assert row["labels"].tolist() == expected["labels"].masked_fill(row["loss_mask"] == 0, X).tolist()
            if can_pack or not packed:
                assert row["position_ids"][:real].tolist() == expected["position_ids"][:real].tolist()
            if can_pack:
                assert row["cu_seqlens"].tolist() == expected["cu_seqlens"].tolist()
            if not packed:
                assert torch.equal(row["attention_mask"][:, :real], expected["attention_mask"][:, :real])
    assert ends_at_a_document > 8


def test_sft_trains_no_chat_to_predict_the_next(tmp_path):
    records = [{"prompt": f"q{number}", "completion": "yes"} for number in range(20)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = {"seq_length": 32, "tokenizer": "bytes", "sources": "chats.jsonl"}
    plain, linked = (mm.Recipe.from_dict(settings | keys, folder=tmp_path) for keys in ({}, {"eod_mask_loss": False}))
    assert [each.labels.tolist() for each in take(linked, 8)] == [each.labels.tolist() for each in take(plain, 8)]


@pytest.mark.parametrize(
    "keys", [GPT_ROWS, {"layout": "bshd", "packing": "concat", "eod_id": 2}, {"eod_mask_loss": False, "align": 4}]
)
def test_cp_ranks_get_slices_of_the_same_rows(tmp_path, keys):
    recipe = ids_recipe(tmp_path, [[*each, 2] for each in numbered(random_lengths(40, 20))], **keys)
    wholes = take(recipe, 6, micro_batch_size=3)
    for cp_rank in range(2):
        topology = mm.Topology(cp_rank=cp_rank, cp_size=2)
        for whole, part in zip(wholes, take(recipe, 6, micro_batch_size=3, topology=topology), strict=True):
            starts = whole.cu_seqlens_padded.tolist() if recipe.layout == "thd" else [0, 16, 32, 48]
            for name in ("input_ids", "labels", "loss_mask", "position_ids"):
                expected = zigzag(getattr(whole, name).flatten().tolist(), starts, cp_rank, 2)
                assert getattr(part, name).flatten().tolist() == expected
            assert not part.media


@pytest.mark.parametrize("keys", [GPT_ROWS, {"eod_mask_loss": False}, {"eod_mask_loss": False, "packing": "none"}])
def test_an_excluded_document_has_no_label_and_is_none(tmp_path, keys):
    documents = numbered(random_lengths(60, 9))
    excluded = set(itertools.chain(*documents[::3]))
    names = [f"ids/0000.parquet:{number}" for number in range(0, 60, 3)]
    rows = one_pass(ids_recipe(tmp_path, documents, **keys))
    fates = Counter()
    for before, after in zip(rows, one_pass(ids_recipe(tmp_path, documents, exclude=names, **keys)), strict=True):
        for token, label, now in torch.cat([before.input_ids, before.labels, after.labels]).T.tolist():
            fate = (token in excluded, label in excluded)
            assert now == (X if any(fate) else label)
            fates[fate] += 1
    assert len(fates) >= 3 and fates[False, True]


def test_an_id_outside_the_vocabulary_is_never_a_label(tmp_path):
    documents = [[9999 if number % 4 == 0 else each[0], *each[1:]] for number, each in enumerate(numbered([4] * 40))]
    path = write_sequences(tmp_path / "web", [[each] for each in documents])
    settings = {"seq_length": 8, "tokenizer": {"vocab_size": 10_000}, "sources": path, "max_bad": 1, **GPT_ROWS}
    assert any(batch.labels[0, -1] == 9999 for batch in one_pass(mm.Recipe.from_dict(settings)))
    write_sequences(tmp_path / "web", [[[20_000, *each[1:]] if each[0] == 9999 else each] for each in documents])
    assert max(batch.labels.max() for batch in one_pass(mm.Recipe.from_dict(settings))) < 10_000


def test_rearranged_documents_are_linked_as_they_lie_in_the_row(tmp_path):
    source = {"path": "ids", "fim": {"rate": 0.5, "prefix": 5, "middle": 6, "suffix": 7}}
    documents = [[*each, 2] for each in numbered(random_lengths(60, 8))]
    recipe = ids_recipe(tmp_path, documents, sources=[source], eos=2, **GPT_ROWS)
    followers = set()
    for batch in one_pass(recipe):
        tokens, labels = (each[0, : batch.tokens].tolist() for each in (batch.input_ids, batch.labels))
        assert labels[:-1] == tokens[1:] and labels[-1] != X
        followers |= {label for token, label in zip(tokens, labels, strict=True) if token == 2}
    assert 5 in followers


def state_of(recipe, rows=5):
    with mm.Loader(recipe, consumed=rows, workers=0) as loader:
        return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("flags", [{"split": "0.7,0.2,0.1"}, {}, {"mock_data": True}, {"sft": True, "split": "9,1"}])
@pytest.mark.parametrize("switch", [None, *SWITCHES])
def test_a_run_from_before_these_keys_keeps_its_rows(tmp_path, tokenizer, monkeypatch, flags, switch):
    monkeypatch.setattr(flag_recipe, "trainer_tokenizer", lambda: tokenizer)
    path = write_sequences(tmp_path / "web", [[each] for each in numbered(random_lengths(60, 9))])
    shares = {"0.7,0.2,0.1": {"valid": 0.2, "test": 0.1}, "9,1": {"valid": 0.1}}.get(flags.get("split"), {})
    settings = {"seq_length": SEQ_LENGTH, "tokenizer": {"vocab_size": VOCAB_SIZE + 1}, "shuffle": "shards"}
    settings |= {"split": shares | {"by": "position"}}
    settings |= {"sources": "synthetic:text" if "mock_data" in flags else path}
    then = mm.Recipe.from_dict(settings | ({} if "sft" in flags else {"layout": "bshd", "packing": "concat"}))
    state = state_of(then)
    state["fingerprint"] = json.loads(state["fingerprint"])
    del state["fingerprint"]["defaults"]
    for key in ("shuffle", "split.by", "reset_position_ids", "eod_mask_loss", "eod_id"):
        del state["fingerprint"]["settings"][key]

    flags = flags | {"data_path": [path]} | ({switch: True} if switch else {})
    resumed = take(recipe_from(saved_fingerprint(state), **flags), 9, state=state)
    for one, other in zip(resumed, take(then, 9, consumed=5), strict=True):
        for name in ("input_ids", "labels", "position_ids"):
            assert torch.equal(getattr(one, name), getattr(other, name))
    with pytest.raises(mm.RecipeError, match=r"`split\.by` was position, and is range"):
        mm.Loader(recipe_from(**flags), state=state)


@pytest.mark.parametrize(
    ("first", "then", "change"),
    [
        ({}, {}, None),
        ({"eod_mask_loss": True}, {"eod_mask_loss": True}, None),
        ({}, {"reset_position_ids": True}, "`reset_position_ids` was False, and is True"),
        ({"eod_mask_loss": True}, {}, "`eod_mask_loss` was True, and is False"),
        ({}, {"split": "8,2"}, "`split.valid` was 0.1, and is 0.2"),
    ],
)
def test_a_resume_notices_a_changed_flag(tmp_path, tokenizer, monkeypatch, first, then, change):
    monkeypatch.setattr(flag_recipe, "trainer_tokenizer", lambda: tokenizer)
    path = write_sequences(tmp_path / "web", [[each] for each in numbered(random_lengths(60, 9))])
    flags = {"data_path": [path], "split": "9,1"}
    state = state_of(recipe_from(**flags | first))
    recipe = recipe_from(saved_fingerprint(state), **flags | then)
    if change:
        with pytest.raises(mm.RecipeError, match=change):
            mm.Loader(recipe, state=state)
    else:
        assert recipe == recipe_from(**flags | first)


def test_mock_data_is_split_in_thirds_as_in_megatron():
    recipe = recipe_from(mock_data=True, split="99,1,0")
    for third, name in enumerate(SPLITS):
        segments = mm.Stream(recipe, name).reader.segments(range(200))
        assert {each.document * 3 // 20_000 for each in segments} == {third}


@pytest.mark.parametrize(
    ("flags", "keys", "message"),
    [
        ({"allow_ambiguous_pad_tokens": True}, {}, "--allow-ambiguous-pad-tokens"),
        ({"short_seq_prob": 0.3}, {"objective": "mlm"}, "--short-seq-prob"),
        ({"sft": True, "tokenizer_type": "SFTTokenizer"}, {}, "--tokenizer-type HuggingFaceTokenizer"),
    ],
)
def test_a_new_run_refuses_a_flag_that_its_rows_cannot_honour(flags, keys, message):
    recipe = mm.Recipe.from_dict({"seq_length": 8, "tokenizer": "bytes", "sources": "a", **keys})
    [fault] = data_flags.contradicted_flags(flags_of(**flags), recipe)
    assert message in fault


@pytest.mark.parametrize("name", ["reset_position_ids", "eod_mask_loss"])
def test_a_switch_that_contradicts_the_recipe_stops_the_start(tmp_path, name):
    settings = {"seq_length": SEQ_LENGTH, "tokenizer": "bytes", "sources": "synthetic:text", **GPT_ROWS}
    (tmp_path / "r.json").write_text(json.dumps(settings))
    with pytest.raises(mm.RecipeError, match=f"the recipe has `{name}: false`"):
        mm.provider((4, 0, 0), args=flags_of(mmdata_recipe=str(tmp_path / "r.json"), **{name: True}))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reset_position_ids": False}, "use `layout: bshd`"),
        ({"eod_mask_loss": False, "objective": "mlm"}, "`eod_mask_loss` is only for `objective: causal`"),
        ({"eod_id": 3, "image": {"size": 8, "tokens": 1}}, "`eod_id` is only for"),
        ({"eod_mask_loss": "sometimes"}, "Use true or false"),
        ({"split": {"train": 0.5, "valid": 0.1}}, "add up to 1"),
        ({"split": {"by": "ranges"}}, "Did you mean `range`"),
    ],
)
def test_keys_that_cannot_hold_are_refused(keys, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.Recipe.from_dict({"seq_length": 8, "tokenizer": "bytes", "sources": "a", **keys})


@pytest.mark.launch
def test_the_gpt_script_has_the_same_validation_loss_on_gpt_dataset(tmp_path, checkout):
    """Each document fills a row and starts with the same id, so no order of the documents changes the rows."""
    rng = random.Random(0)
    documents = [[1, *rng.choices(range(2, 63), k=SEQ_LENGTH - 1)] for _ in range(1000)]
    for document in documents:
        document[rng.randint(3, 12)] = document[-1] = 63
    documents[969:999] = [documents[969]] * 30  # the valid split of the default `--split`
    flags = [*TINY, "--num-layers", "1", "--train-iters", "1", "--lr", "0", "--seq-length", SEQ_LENGTH]
    flags += ["--max-position-embeddings", SEQ_LENGTH, "--tokenizer-type", "NullTokenizer", "--vocab-size", "64"]
    flags += ["--data-path", write_sequences(tmp_path / "web", [[each] for each in documents])]
    flags += ["--reset-position-ids", "--reset-attention-mask", "--eod-mask-loss", "--transformer-impl", "local"]
    theirs, ours = (losses_in(train(1, checkout / "pretrain_gpt.py", *flags, *more)) for more in ([], OURS))
    assert ours["valid"] == pytest.approx(theirs["valid"], abs=1e-5)
