"""The provider, with Megatron's flags as a namespace. test_trainer.py runs it under the real trainer."""

import argparse
import dataclasses
import itertools
import json
import pickle
import shutil
import threading

import pytest
import torch
from media_support import flat
from support import assert_same, segments, take, write_parquet
from trainer_support import flags_for

import megatron_mmdata as mm
from megatron_mmdata.plugin import checks
from megatron_mmdata.plugin import flags as data_flags
from megatron_mmdata.plugin.flags import recipe_of
from megatron_mmdata.plugin.job import Job
from megatron_mmdata.plugin.runner import needed_flags

pytestmark = pytest.mark.every_megatron
COUNTS = (40, 8, 0)
PADDED, BERT = {"layout": "bshd"}, {"layout": "bshd", "objective": "mlm"}
TWO_SOURCES = {"sources": [{"path": "ids", "name": name} for name in "ab"]}
SETS = {"multiple_validation_sets": True, "full_validation": True}
LONGER = {"phases": [{"from_row": 24, "seq_length": 32}]}


def test_resolve_provider():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dataset-provider", choices=["mock"], default="mock")  # as MIMO's script has it
    parse = mm.add_arguments(mm.add_arguments(parser)).parse_args
    ours = mm.resolve_provider(parse(["--dataset-provider", "megatron_mmdata:provider"]))
    assert ours is mm.provider is mm.train_valid_test_datasets_provider and ours.is_distributed
    assert mm.resolve_provider(parse([]), default=print) is print
    assert mm.resolve_provider(parse(["--mmdata-recipe", "r.yaml"]), default=print) is mm.provider
    for name, message in [("megatron_mmdata", "module:attr"), ("no_such:f", "cannot be imported")]:
        with pytest.raises(mm.RecipeError, match=message):
            mm.resolve_provider(name)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("keys", [{"align": 4}, PADDED, BERT])
def test_single_and_external_give_the_streams_rows(tmp_path, keys):
    args = flags_for(tmp_path, keys, create_attention_mask_in_dataloader=keys is PADDED)
    dataset, valid, test = mm.provider(COUNTS, args=args)
    assert (len(dataset), len(valid), test, valid.split.name) == (40, 8, None, "valid")
    single = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(dataset)), 2, num_workers=1, timeout=120)
    args.dataloader_type = "external"
    stream = mm.Stream(mm.Recipe.load(args.mmdata_recipe))
    for step, (one, other) in enumerate(zip(single, mm.provider(COUNTS, args=args)[0], strict=False)):
        stacked = torch.utils.data.default_collate([dataset[2 * step], dataset[2 * step + 1]])
        assert one.keys() == other.keys() == stacked.keys()
        assert all(torch.equal(one[key], other[key].cpu()) and torch.equal(one[key], stacked[key]) for key in one)
        row, expected = dataset[2 * step], stream[2 * step]
        assert row["text" if keys is BERT else "tokens"].tolist() == expected.input_ids[0].tolist()
        assert row["labels"].tolist() == expected.labels[0].tolist()
        if keys is BERT:
            assert row.keys() == {"text", "types", "labels", "loss_mask", "padding_mask", "is_random"}
            assert {value.dtype for value in row.values()} == {torch.int64} and row["is_random"].dim() == 0
        elif keys is PADDED:
            assert torch.equal(row["attention_mask"], torch.ones(1, 16, 16).triu(1).bool())
        else:
            starts = expected.cu_seqlens_padded.tolist()
            assert row["cu_seqlens"].tolist() == starts + [16] * (17 - len(starts))
            assert (row["max_seqlen"].tolist(), row["max_seqlen"].dtype) == (expected.max_seqlen, torch.int32)
            joined, _ = mm.get_batch(iter([one]), "hf", device="cpu")
            assert joined["cu_seq_lens"].tolist()[: len(starts)] == starts and joined["input_ids"].shape == (1, 32)
    assert step == 19


@pytest.mark.parametrize(
    ("keys", "flags", "named"),
    [
        ({}, {"dataloader_inter_document_masking": False}, "--sft"),
        ({}, {"context_parallel_size": 2}, "Pass `--sft` in its place"),
        ({}, {"sft": True, "create_attention_mask_in_dataloader": True}, "--no-create-attention-mask"),
        ({}, {"sft": True, "full_validation": True}, "filler row"),
        ({}, {"dataloader_type": "cyclic"}, "`single` or `external`"),
        ({}, {"seq_length": 32}, "--seq-length"),
        ({}, {"phase_transition_iterations": [5]}, "--phase-transition-iterations"),
        ({}, {"hybrid_context_parallel": True}, "slices wrongly under `--hybrid-context-parallel"),
        ({}, {"hybrid_context_parallel": True, "num_experts": 2}, "do not follow the cp groups"),
        (PADDED, {"sequence_packing_scheduler": "dp_balanced"}, "takes only causal text"),
        ({}, {"dynamic_context_parallel": True, "iterations_to_skip": [3]}, "--iterations-to-skip"),
        ({}, {"pipeline_model_parallel_size": 2, "variable_seq_lengths": False}, "--micro-batch-size 1"),
        ({}, {"full_validation": True, "tensor_model_parallel_size": 2}, "--dataloader-type external"),
        ({}, {"padded_vocab_size": 128}, "--vocab-size 1048576"),
        ({}, {"mmdata_broadcast": "pp"}, "--mmdata-broadcast"),
        ({"align": 2}, {"mmdata_align": 4}, "--mmdata-align"),
        ({"split": None}, {"eval_iters": 10}, "--eval-iters 0"),
        ({"pad": "tight"}, {}, "pad: fixed"),
        ({"objective": "mlm"}, {"dataloader_inter_document_masking": False}, "layout: bshd"),
        (PADDED, {"sft": True}, "`--sft` expects packed rows"),
        (BERT, {"bert_binary_head": True}, "--bert-no-binary-head"),
        (BERT, {"context_parallel_size": 2, "mmdata_style": "batch"}, "no padding mask under cp"),
        ({"objective": "mlm", "align": 4}, {}, "align: 1"),
        ({}, {"overlap_moe_expert_parallel_comm": True}, "drops `cu_seqlens`"),
        (PADDED, {"overlap_moe_expert_parallel_comm": True}, "would count padding"),
        ({}, {"cuda_graph_impl": "local"}, "cannot hold the `cu_seqlens`"),
        ({}, {"cuda_graph_impl": "transformer_engine", "cuda_graph_modules": ["attn", "mlp"]}, "cannot hold"),
        (PADDED, {"cuda_graph_impl": "full_iteration", "mmdata_style": "batch"}, "only a dict"),
        (PADDED | {"pad": "tight"}, {"cuda_graph_impl": "local", "mmdata_style": "batch"}, "need one shape"),
        ({"pad": "tight"}, {"tp_comm_overlap": True, "mmdata_style": "batch"}, "--tp-comm-overlap"),
        ({}, {"linear_cp_layout": "contiguous", "context_parallel_size": 2, "mmdata_style": "batch"}, "zigzag"),
        ({}, {"fim_data": True}, "--fim-data"),
        ({}, {"fim_split_sample": "<file>"}, "--fim-split-sample"),
        ({}, {"multiple_validation_sets": True}, "only with `--full-validation`"),
        (TWO_SOURCES, SETS | {"validation_set_names": ["x"]}, "has 1 names, but the sets are a, b"),
        (LONGER, {"seq_length": 16, "global_batch_size": 8}, "Pass `--exit-interval 3` to save and stop there"),
        (LONGER, {"seq_length": 16, "global_batch_size": 8, "exit_interval": 4}, "would cross row 24"),
        (LONGER, {"seq_length": 16, "global_batch_size": 10}, "move the phase's `from_row` to 20 or 30"),
        (LONGER, {"seq_length": 16, "consumed_train_samples": 24}, "Pass `--seq-length 32`"),
        ({"sources": [{"path": "ids", "max_epochs": 1}]}, {}, "The stream ends after"),
        (TWO_SOURCES, {"validation_set_names": ["a", "b"], "full_validation": True}, "--validation-set-names"),
    ],
)
def test_what_would_hang_or_mislead_is_refused(tmp_path, keys, flags, named):
    with pytest.raises(mm.RecipeError, match=named):
        mm.provider(COUNTS, args=flags_for(tmp_path, keys, **flags))


def test_a_job_ends_at_a_change_of_length_and_the_next_validates_at_the_new_one(tmp_path):
    args = flags_for(tmp_path, LONGER, seq_length=16, global_batch_size=8, exit_interval=3)
    assert len(mm.provider(COUNTS, args=args)[0]) == 24
    args.dataloader_type = "external"
    batches = mm.provider(COUNTS, args=args)[0]
    assert {batch["tokens"].shape for batch in itertools.islice(batches, 12)} == {(2, 16)}
    with pytest.raises(mm.RecipeError, match="`seq_length` changes at row 24"):
        next(batches)
    vars(args).update(seq_length=32, consumed_train_samples=24)
    assert {next(data)["tokens"].shape for data in mm.provider(COUNTS, args=args)[:2]} == {(2, 32)}


def test_the_validation_sets_are_the_outer_entries_or_those_that_are_named(tmp_path, caplog):
    write_parquet(tmp_path / "one.parquet", ids=[[7, 8]])
    keys = {"sources": [{"name": "g", **TWO_SOURCES}, "one.parquet", {"path": "ids", "name": "c"}]}
    for names, expected in [(None, [["a", "b"], ["c"]]), (["c", "a"], [["c"], ["a"]])]:
        valid = mm.provider((40, None, 0), args=flags_for(tmp_path, keys, **SETS, validation_set_names=names))[1]
        assert [list(each.stream.shards) for each in valid] == expected
    assert "'one.parquet' gets no validation loss" in caplog.text


def test_the_fim_flags_are_the_key():
    flags = {
        "fim_rate": 0.9,
        "fim_spm_rate": 0.1,
        "fim_prefix_token": "<p>",
        "fim_middle_token": "7",
        "fim_eod_token": "9",
    }
    recipe = recipe_of(Job(seq_length=16, vocab_size=99, data_path=["a", "b"], fim_data=True, **flags))
    assert [dataclasses.astuple(source.fim) for source in recipe.sources] == [(0.9, 0.1, "<p>", 7, None, None)] * 2
    assert recipe.eos == 9


def test_a_retirement_during_a_job_is_recorded_for_a_resume_without_the_files(tmp_path):
    write_parquet(tmp_path / "short" / "0.parquet", ids=[[7, 8]] * 9)
    keys = {"sources": [{"path": "ids", "weight": 1}, {"path": "short", "weight": 1, "max_epochs": 1}], "split": None}
    args = flags_for(tmp_path, keys, save=str(tmp_path / "saved"), load=str(tmp_path / "saved"))
    expected = mm.provider(COUNTS, args=args)[0][20]["tokens"]
    shutil.rmtree(tmp_path / "short")
    args.consumed_train_samples = 20
    assert torch.equal(mm.provider(COUNTS, args=args)[0][20]["tokens"], expected)


def test_the_runners_flags_are_accepted(tmp_path):
    stock = {"dataloader_inter_document_masking": False, "create_attention_mask_in_dataloader": True, "eval_iters": 9}
    for cp_size, flag in ((1, "dataloader_inter_document_masking"), (2, "sft")):
        args = flags_for(tmp_path, {"split": None}, context_parallel_size=cp_size, **stock)
        needed = needed_flags(args, mm.Recipe.load(args.mmdata_recipe))
        assert needed == {flag: True, "create_attention_mask_in_dataloader": False, "eval_iters": 0}
        vars(args).update(needed)
        assert mm.provider(COUNTS, args=args)[1:] == (None, None)


def test_every_data_flag_of_the_installed_megatron_is_classified():
    arguments = pytest.importorskip("megatron.training.arguments")
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser())
    assert data_flags.unclassified(parser) == {}
    actions = {action.dest: action for action in parser._actions}
    walked = [a.dest for g in parser._action_groups if data_flags.GROUPS.search(g.title) for a in g._group_actions]
    assert {"data_path", "tokenizer_model", "full_validation", "fim_rate", "num_workers", "sft"} <= set(walked)
    for name in data_flags.RULES.keys() & actions.keys():
        rule = data_flags.RULES[name]
        assert rule.default == actions[name].default, name
        assert (rule.flag or f"--{name.replace('_', '-')}") in actions[name].option_strings, name


def test_the_job_reads_only_flags_that_exist():
    arguments = pytest.importorskip("megatron.training.arguments")
    parser = mm.add_arguments(arguments.add_megatron_arguments(argparse.ArgumentParser()))
    derived = {"script", "wording", "params_dtype", "variable_seq_lengths", "mmdata_one_validation_set"}
    of_mimos_script = {"image_size", "image_seq_length", "total_seq_length", "image_token_id", "pad_token_id"}
    of_mimos_script |= {"model_provider", "language_model_type", "use_packed_sequence", "disable_vision_class_token"}
    newer = {"train_full_dataset", "dynamic_context_parallel", "sequence_packing_scheduler"}
    newer |= {"pad_packed_seq_alignment"}
    newer |= {"attention_cp_layout", "linear_cp_layout"}
    missing = {each.name for each in dataclasses.fields(Job)} - {action.dest for action in parser._actions}
    # 0.21 has renamed hybrid cp to dynamic cp, so each version lacks one of the two.
    assert missing - derived - of_mimos_script in (
        newer,
        {"dynamic_context_parallel"},
        {"hybrid_context_parallel"},
        set(),
    )


@pytest.mark.parametrize(
    ("keys", "flags", "named"),
    [
        ({}, {"data_cache_path": "cache"}, "--data-cache-path"),
        ({}, {"object_storage_cache_path": "cache"}, "--object-storage-cache-path"),
        ({}, {"packing_buffer_size": 8}, "--packing-buffer-size"),
        ({}, {"mmap_bin_files": False}, "--no-mmap-bin-files"),
        ({}, {"num_workers": 8, "dataloader_type": "external"}, "--mmdata-workers"),
    ],
)
def test_what_has_no_effect_is_named_in_one_warning(tmp_path, caplog, keys, flags, named):
    mm.provider(COUNTS, args=flags_for(tmp_path, keys))
    assert not caplog.records
    mm.provider(COUNTS, args=flags_for(tmp_path, keys, **flags))
    [warning] = caplog.messages
    assert named in warning


@pytest.mark.parametrize(
    ("keys", "flags", "named"),
    [
        ({}, {"data_path": ["a"]}, "`--data-path` would have no effect beside a recipe"),
        ({}, {"valid_data_path": ["a"]}, "--valid-data-path"),
        ({}, {"split": "9,1,0"}, "--split"),
        ({}, {"mock_data": True}, "--mock-data"),
        ({}, {"fim_rate": 0.9}, "--fim-rate"),
        ({}, {"chat_template": "{{ messages }}"}, "--chat-template"),
        (BERT, {"mask_prob": 0.3}, "--mask-prob"),
        ({}, {"sample_rate": 0.5}, "--sample-rate"),
        ({}, {"sft_tokenizer_prompt_format": "identity"}, "--sft-tokenizer-prompt-format"),
        ({}, {"tokenizer_hf_no_include_special_tokens": True}, "--tokenizer-hf-no-include-special-tokens"),
        (
            PADDED | {"packing": "concat"},
            {"reset_attention_mask": True, "transformer_impl": "transformer_engine"},
            "--reset-attention-mask",
        ),
    ],
)
def test_a_flag_that_asks_for_other_rows_stops_a_new_run_but_no_resume(tmp_path, caplog, keys, flags, named):
    with pytest.raises(mm.RecipeError, match=named):
        mm.provider(COUNTS, args=flags_for(tmp_path, keys, **flags))
    folders = {"save": str(tmp_path / "saved"), "load": str(tmp_path / "saved")}
    mm.provider(COUNTS, args=flags_for(tmp_path, keys, **folders))
    mm.provider(COUNTS, args=flags_for(tmp_path, keys, **folders, **flags, consumed_train_samples=4))
    is_met_by_the_saved_run = "tokenizer_hf_no_include_special_tokens" in flags  # which has recorded `bos: false`
    assert (named in caplog.text) != is_met_by_the_saved_run


def test_flags_that_say_what_the_recipe_says_pass_in_silence(tmp_path, caplog):
    keys = BERT | {"mlm": {"probability": 0.3}}
    mm.provider(COUNTS, args=flags_for(tmp_path, keys, split="70,30,0", mask_prob=0.3))
    assert not caplog.records


def test_a_tokenizer_flag_must_give_the_recipes_ids(tmp_path, monkeypatch):
    from megatron.core.tokenizers import MegatronTokenizer

    theirs = MegatronTokenizer.from_pretrained("openai-community/gpt2", {"library": "huggingface"})
    monkeypatch.setattr(checks, "trainer_tokenizer", lambda: theirs)
    keys = {"sources": "synthetic:text", "tokenizer": "openai-community/gpt2"}
    mm.provider(COUNTS, args=flags_for(tmp_path, keys, tokenizer_model="a/copy"))
    with pytest.raises(mm.RecipeError, match="`--tokenizer-model` gives other ids"):
        mm.provider(COUNTS, args=flags_for(tmp_path, keys | {"tokenizer": "bytes"}, tokenizer_model="a/copy"))


def test_a_data_flag_of_a_later_megatron_is_refused(tmp_path):
    parser = argparse.ArgumentParser()
    parser.add_argument_group("data and dataloader").add_argument("--drop-short", type=int, default=0)
    later = mm.add_arguments(parser).parse_args(["--drop-short", "9"])
    with pytest.raises(mm.RecipeError, match="`--drop-short` would have no effect"):
        mm.provider(COUNTS, args=flags_for(tmp_path, drop_short=9, mmdata_unclassified=later.mmdata_unclassified))


@pytest.mark.parametrize(("flags", "multiple"), [({"fp8": "e4m3"}, 16), ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, 32)])
def test_tight_micro_batches_suit_fp8(tmp_path, flags, multiple):
    keys, own = {"pad": "tight", "packing": "none"}, {"dataloader_type": "external", "mmdata_style": "batch"}
    plain, rounded = (mm.provider(COUNTS, args=flags_for(tmp_path, keys, **own, **more))[0] for more in ({}, flags))
    for one, other in itertools.islice(zip(plain, rounded, strict=True), 9):
        assert other.slots == -(-one.slots // multiple) * multiple and segments(one) == segments(other)


def test_virtual_stages_share_one_loader(tmp_path):
    args = flags_for(tmp_path, dataloader_type="external", mmdata_style="batch", consumed_train_samples=6)
    before = threading.active_count()
    stages = [mm.provider(COUNTS, vp_stage=stage, args=args)[0] for stage in range(8)]
    expected = take(mm.Recipe.load(args.mmdata_recipe), 12, micro_batch_size=2, consumed=6)
    for group in range(3):
        read = [[next(stage) for _ in range(2)] for stage in stages]
        assert all(batches[1] is read[0][1] for batches in read)
        assert_same(read[7][1], expected[2 * group + 1])
    assert threading.active_count() <= before + 2
    for _ in range(6):
        next(stages[0])
    assert_same(next(stages[1]), expected[6])  # left far behind, it still gets its own next batch


def test_save_state_and_restore_state(tmp_path):
    args = flags_for(tmp_path, dataloader_type="external")
    first, second = (mm.provider(COUNTS, args=args)[0] for _ in range(2))
    next(first)
    torch.save(first.save_state(), tmp_path / "state.pt")
    second.restore_state(torch.load(tmp_path / "state.pt", weights_only=True))
    assert torch.equal(next(first)["tokens"], next(second)["tokens"])
    other = mm.provider(COUNTS, args=flags_for(tmp_path, {"seed": 1}, dataloader_type="external"))[0]
    with pytest.raises(mm.RecipeError, match="`seed`"):
        other.restore_state(first.save_state())


def test_full_validation_has_a_length_and_a_second_pass(tmp_path):
    args = flags_for(tmp_path, PADDED, dataloader_type="external", full_validation=True, micro_batch_size=5)
    rows = len(mm.Stream(mm.Recipe.load(args.mmdata_recipe), "valid", once=True))
    valid = mm.provider((40, None, 0), args=args)[1]
    first, second = ([batch["tokens"].tolist() for batch in valid] for _ in range(2))
    assert first == second and len(first) == len(valid) == -(-rows // 5)


def test_megatrons_own_flags_make_a_recipe(tmp_path):
    a, b = (write_parquet(tmp_path / f"{name}.parquet", ids=[[5, 6]]) for name in "ab")
    common = {"seq_length": 8, "seed": 3, "tokenizer_type": "NullTokenizer", "vocab_size": 50}
    recipe = recipe_of(Job.from_args(argparse.Namespace(data_path=["0.7", a, "3e-1", b], split="90,8,2", **common)))
    assert [(source.name, source.weight) for source in recipe.sources] == [("a.parquet", 0.7), ("b.parquet", 0.3)]
    assert (recipe.seq_length, recipe.seed, recipe.split.valid, recipe.split.test) == (8, 3, 0.08, 0.02)
    assert (recipe.layout, recipe.packing, recipe.tokenizer.vocab_size) == ("bshd", "concat", 50)
    recipe = recipe_of(Job.from_args(argparse.Namespace(train_data_path=[a], valid_data_path=[b], sft=True, **common)))
    assert [source.split for source in recipe.sources] == ["train", "valid"] and recipe.layout == "thd"
    for flags, message in [({}, "--mmdata-recipe"), ({"data_path": ["1", a, b]}, "one weight before each path")]:
        with pytest.raises(mm.RecipeError, match=message):
            recipe_of(Job.from_args(argparse.Namespace(**flags, **common)))


def test_gpt2s_vocab_and_merge_files(tmp_path):
    from huggingface_hub import hf_hub_download

    files = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    files = {flag: hf_hub_download("openai-community/gpt2", name) for flag, name in files.items()}
    data = [write_parquet(tmp_path / "a.parquet", ["Hello world"])]
    args = argparse.Namespace(data_path=data, seq_length=3, tokenizer_type="GPT2BPETokenizer", **files)
    assert mm.provider(COUNTS, args=args)[0][0]["tokens"].tolist() == [15496, 995, 50256]


def test_mimos_flags_give_its_mock_set():
    flags = {"image_size": 16, "image_seq_length": 5, "total_seq_length": 12, "pad_token_id": 0, "image_token_id": 99}
    args = argparse.Namespace(**flags, micro_batch_size=3, params_dtype=torch.bfloat16)
    train, valid, _ = mm.provider(COUNTS, args=args)
    rows = next(iter(torch.utils.data.DataLoader(train, 3)))
    assert rows.keys() == {"input_ids", "labels", "loss_mask", "position_ids", "modality_inputs"} and len(valid) == 8
    assert rows["modality_inputs"]["images"]["clip_encoder"]["x"].shape == (3, 3, 16, 16)
    assert rows["modality_inputs"]["images"]["clip_encoder"]["x"].dtype == torch.bfloat16
    assert (rows["input_ids"][:, :5] == 99).all() and rows["input_ids"].shape == (3, 12)
    assert train[1]["modality_inputs"]["images"]["clip_encoder"]["x"].shape == (3, 16, 16)
    inputs, _ = mm.get_batch(
        iter([mm.Stream(train.stream.recipe)[0]]), "mimo", device="cpu", names={"pixel_values": "a.b.c"}
    )
    assert inputs["modality_inputs"]["a"]["b"]["c"].shape == (1, 3, 16, 16)
    with pytest.raises(mm.RecipeError, match="more placeholders than"):
        mm.provider(COUNTS, args=argparse.Namespace(**flags | {"image_seq_length": 13}))


def test_a_flag_that_hangs_on_a_text_only_rank_is_refused(tmp_path):
    keys = {"layout": "bshd", "image": {"size": 8, "tokens": 2}}
    with pytest.raises(mm.RecipeError, match="--overlap-grad-reduce"):
        mm.provider(COUNTS, args=flags_for(tmp_path, keys, overlap_grad_reduce=True))


def test_megatrons_scripts_get_weights_but_no_pairs(tmp_path, caplog):
    path = write_parquet(
        tmp_path / "p.parquet", prompt=list("abcdefghijklmnopqrst"), chosen=["b"] * 20, rejected=["c"] * 20
    )
    keys = {"tokenizer": "bytes", "sources": [str(path)]}
    with pytest.raises(mm.RecipeError, match="would train on the rejected answers"):
        mm.provider(COUNTS, args=flags_for(tmp_path, keys))
    assert len(mm.provider(COUNTS, args=flags_for(tmp_path, keys, mmdata_style="batch"))[0][0].pairs) == 2

    keys["sources"] = [{"path": str(path), "completion": "chosen", "loss_weight": 0.5, "keep": ["prompt"]}]
    assert set(mm.provider(COUNTS, args=flags_for(tmp_path, keys))[0][0]["loss_mask"].tolist()) == {0, 0.5}
    assert "read no `keep` field" in caplog.text
    with pytest.raises(mm.RecipeError, match="BERT takes a mask of 0 and 1"):
        mm.provider(COUNTS, args=flags_for(tmp_path, BERT | {"sources": [{"path": "ids", "loss_weight": 0.5}]}))


def vision_flags(folder, records, image=None, **flags):
    for level in (10, 20):
        (folder / f"{level}.png").write_bytes(flat(level))
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    recipe = {"seq_length": 12, "tokenizer": "bytes", "sources": "a.jsonl", "layout": "bshd"}
    (folder / "r.yaml").write_text(json.dumps(recipe | {"image": {"size": 8, "tokens": 3} | (image or {})}))
    return argparse.Namespace(mmdata_recipe=str(folder / "r.yaml"), **flags)


LLAVA = {
    "use_packed_sequence": False,
    "img_h": 8,
    "img_w": 8,
    "patch_dim": 8,
    "seq_length": 2,
    "dataloader_seq_length": 12,
}
PAGE = {"text": "A<image>B<image>C", "images": ["10.png", "20.png"]}


def test_megatrons_llava_script_gets_one_id_for_each_picture(tmp_path):
    train, _, _ = mm.provider([4, 0, 0], args=vision_flags(tmp_path, [PAGE], **LLAVA))
    [rows] = itertools.islice(torch.utils.data.DataLoader(train, batch_size=2), 1)
    assert rows["tokens"][1].tolist() == [65, -200, 66, -200, 67, 256, 257, 257, *[0] * 5]
    assert rows["labels"][1].tolist() == [-100, 66, -100, 67, 256, *[-100] * 8]
    assert torch.equal(rows["loss_mask"], (rows["labels"] >= 0).float()) and rows["image"].shape == (4, 3, 8, 8)


@pytest.mark.parametrize(
    ("records", "image", "flags", "message"),
    [
        ([PAGE], {"size": 16}, LLAVA, r"Write `image.size: \[8, 8\]`"),
        ([PAGE], {"tokens": 1}, LLAVA, "Write `image.tokens: 2`"),
        ([{"text": "A", "images": []}], {}, LLAVA, "a micro-batch with no picture"),
        (
            [PAGE],
            {},
            {"language_model_type": "llama3_8b"},
            "examples/multimodal/train.py reads keys that these rows lack",
        ),
        ([PAGE], {}, {"model_provider": "video_llava_vlm"}, "has no encoder for image"),
    ],
)
def test_what_megatrons_vision_scripts_cannot_take_is_refused(tmp_path, records, image, flags, message):
    with pytest.raises(mm.RecipeError, match=message):
        mm.provider([4, 0, 0], args=vision_flags(tmp_path, records, image, **flags))


def test_mimos_script_gets_its_own_id_and_names(tmp_path):
    train, _, _ = mm.provider([4, 0, 0], args=vision_flags(tmp_path, [PAGE], model_provider="llava_vlm"))
    [rows] = itertools.islice(torch.utils.data.DataLoader(train), 1)
    assert rows["input_ids"][0, :5].tolist() == [65, 32000, 32000, 32000, 66]
    assert len(rows["modality_inputs"]["images"]["clip_encoder"]["pixel_values"]) == 2
