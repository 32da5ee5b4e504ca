import pickle
import random

import pytest
import torch
from record_support import TEMPLATE, assistant, sharegpt, user, write
from support import X, one_pass, recipe_for

import megatron_mmdata as mm

IDS = {"vocab_size": 99, "pad_id": 0, "mask_id": 4}


def lists(batch, *names):
    return [batch[name].tolist() for name in names]


def test_text_and_ids_are_packed():
    batch = mm.Collator("bytes")(["ab", {"text": "c"}, [7, 8], {"input_ids": torch.tensor([9])}])
    assert lists(batch, "input_ids", "labels", "cu_seq_lens") == [
        [[97, 98, 256, 99, 256, 7, 8, 9]],
        [[98, 256, X, 256, X, 8, X, X]],
        [0, 3, 5, 7, 8],
    ]
    assert batch["cu_seq_lens"].dtype == torch.int32 and batch["max_length"] == 3


def test_the_tail_is_sized_by_the_topology():
    batch = mm.Collator(IDS, topology=mm.Topology(tp_size=8, sequence_parallel=True))([[5, 6], [7, 8, 9]])
    assert lists(batch, "loss_mask", "cu_seq_lens") == [[[1, 0, 1, 1, 0, 0, 0, 0]], [0, 2, 5, 8]]


def test_case_1_through_get_batch():
    topology = mm.Topology(cp_rank=1, cp_size=2)
    batch = pickle.loads(pickle.dumps(mm.Collator(IDS, topology=topology)))([[1, 2, 3, 4, 5], [6, 7, 8]])
    inputs, _ = mm.get_batch(iter([batch]), "hf", topology=topology, device="cpu")
    assert lists(inputs, "input_ids", "shift_labels") == [[[3, 4, 5, 0, 7, 8]], [[4, 5, X, X, 8, X]]]


@pytest.mark.parametrize(
    ("record", "ids", "labels"),
    [
        ({"labels": [X, X, 7, 8]}, [5, 6, 7, 8], [X, 7, 8, X]),
        ({"labels": [5, 6, 7, 8], "text": "what the ids were made of"}, [5, 6, 7, 8], [6, 7, 8, X]),
        ({"completion_mask": [0, 0, 0, 1]}, [5, 6, 7, 8], [X, X, 8, X]),
        ({"assistant_masks": [0, 1, 1, 0], "loss_mask": [1, 1, 0, 1]}, [5, 6, 7, 8], [6, X, X, X]),
        ({"attention_mask": [0, 1, 1, 0]}, [6, 7], [7, X]),
        ({"seq_lengths": [2, 2]}, [5, 6, 7, 8], [6, X, 8, X]),
        ({"position_ids": [0, 1, 2, 0]}, [5, 6, 7, 8], [6, 7, X, X]),
        ({"labels": 3}, [5, 6, 7, 8], [6, 7, 8, X]),
    ],
)
def test_stored_labels_and_masks_line_up_with_the_ids(record, ids, labels):
    record = {"input_ids": [5, 6, 7, 8], **record}
    as_tensors = {name: value if name == "text" else torch.tensor(value) for name, value in record.items()}
    for sample in (record, as_tensors):
        assert lists(mm.Collator(IDS)([sample]), "input_ids", "labels") == [[ids], [labels]]


def test_each_sample_has_its_own_shape_and_keeps_its_place():
    samples = [
        {"prompt": "a", "completion": "b", "w": 2},
        {"messages": [user("q"), assistant("r")], "w": 1},
        {"prompt": "a", "completion": "b", "label": False, "w": 1},
        {"prompt": "c", "completion": "d", "w": 0.5},
        {"prompt": "too long to keep a label", "completion": "d", "w": 1},
        {"prompt": "e", "chosen": "f", "rejected": "g", "w": 1},
    ]
    batch = mm.Collator("bytes", seq_length=12, overlong="truncate", chat_template=TEMPLATE, loss_weight="w")(samples)
    assert batch["input_ids"][0].tolist() == [256 if n == 36 else n for n in b"ab$u:q$a:r$cd$ef$eg$"]
    assert batch["loss_mask"][0].tolist() == [2, 2, 0, *[0] * 5, 1, 1, 0, 0.5, 0.5, 0, 1, 1, 0, 1, 1, 0]
    _, loss_inputs = mm.get_batch(external_batch=pickle.loads(pickle.dumps(batch)), style="hf", device="cpu")
    assert loss_inputs["documents"] == ["sample 0", "sample 1", "sample 3", "sample 5", "sample 5"]
    assert loss_inputs["pairs"].tolist() == batch["pairs"].tolist() == [[3, 4]]
    assert loss_inputs["document_index"][0].bincount().tolist() == [3, 8, 3, 3, 3]


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_a_batch_whose_samples_are_all_left_out_is_padding(layout):
    batch = mm.Collator("bytes", layout=layout, loss_weight=2)([{"prompt": "a", "completion": "b", "label": False}])
    assert batch["input_ids"].unique().tolist() == [257] and not batch["loss_mask"].any()


def random_record(shape, rng):
    def words():
        return "".join(rng.choices("abc de", k=rng.randint(1, 12))).strip() or "a"

    ids = [rng.randrange(5, 99) for _ in range(rng.randint(4, 40))]
    cut = rng.randrange(2, len(ids) - 1)
    flags = [0] * cut + [1] * (len(ids) - cut)
    padded = {"input_ids": [0, *ids, 0, 0], "attention_mask": [0, *[1] * len(ids), 0, 0]}
    turns = [user(words()), assistant(words(), weight=rng.randint(0, 1)), user(words()), assistant(words())]
    return {
        "text": {"text": words() * rng.randint(1, 4)},
        "ids": {"input_ids": ids},
        "labels": {"input_ids": ids, "labels": [X] * cut + ids[cut:]},
        "completion mask": {"input_ids": ids, "completion_mask": flags},
        "named mask": {"tokens": ids, "mine": flags},
        "padded": padded | {"assistant_masks": [0, *flags, 0, 0]},
        "pack": {"input_ids": ids, "seq_lengths": [cut, len(ids) - cut]},
        "numbered pack": {"input_ids": ids, "attention_mask": [1 + flag for flag in flags]},
        "bridge pack": {"input_ids": ids, "seq_start_id": [0, cut], "loss_mask": flags},
        "completion": {"prompt": words(), "completion": words()},
        "completion of ids": {"prompt": ids[:cut], "completion": ids[cut:]},
        "pair of ids": {"prompt_ids": ids[:2], "chosen_ids": [3, *ids[2:cut]], "rejected_ids": [4, *ids[cut:]]},
        "named fields": {"q": words(), "a": words()},
        "kto": {"prompt": words(), "completion": words(), "label": rng.random() < 0.7},
        "alpaca": {"instruction": words(), "input": words(), "output": words()},
        "chat": {"messages": turns},
        "sharegpt": {"conversations": sharegpt(("human", words()), ("gpt", words())), "system": words()},
        "segments": {"segments": [{"text": words(), "label": False}, {"text": words(), "label": True}]},
        "pair": {"prompt": words(), "chosen": "x" + words(), "rejected": "y" + words()},
    }[shape] | {"w": rng.choice([0.5, 1, 3])}


SHAPES = ["text", "ids", "labels", "completion mask", "named mask", "padded", "pack", "numbered pack", "bridge pack"]
SHAPES += ["completion", "named fields", "kto", "alpaca", "chat", "sharegpt", "segments", "pair"]
SHAPES += ["completion of ids", "pair of ids"]
SOURCES = {"named mask": {"mask": "mine"}, "named fields": {"prompt": "q", "completion": "a", "prompt_format": "chat"}}


def documents_in(batches):
    """Return the ids, labels, weights and positions of each document."""
    found = []
    for batch in batches:
        inputs, loss_inputs = mm.get_batch(external_batch=batch, style="hf", device="cpu")
        tensors = (inputs["input_ids"], loss_inputs["labels"], loss_inputs["loss_mask"], inputs["position_ids"])
        for place in range(len(loss_inputs["documents"])):
            found.append([tensor[loss_inputs["document_index"] == place].tolist() for tensor in tensors])
    return sorted(found)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_record_gives_what_the_loader_gives(tmp_path, shape):
    rng = random.Random(shape)
    for trial in range(4):
        records = [random_record(shape, rng) for _ in range(20)]
        source = SOURCES.get(shape, {}) | {"loss_weight": rng.choice([None, "w", 2])}
        keys = {"chat_template": TEMPLATE, "seq_length": rng.choice([32, 128]), "train_on": rng.choice([None, "last"])}
        keys |= {"layout": "thd", "align": 4} if trial % 2 or "pair" in shape else {"layout": "bshd"}
        if trial == 0 and shape in SHAPES[:9]:  # every token that may be a label is one, and none is replaced
            keys |= {"objective": "mlm", "mlm": {"probability": 1, "mask": 0, "random": 0}}
        else:
            keys |= {"bos": rng.choice([None, 258]), "eos": rng.choice([None, False, 259])}
        recipe = recipe_for(write(tmp_path / str(trial), records), "bytes", source, overlong="truncate", **keys)
        collator = mm.Collator("bytes", overlong="truncate", **keys, **source)
        expected = documents_in(one_pass(recipe))
        assert expected and documents_in(map(collator, (records[:1], records[1:8], records[8:]))) == expected


def test_keys_that_need_a_loader_are_refused():
    with pytest.raises(mm.RecipeError, match=r"no argument `where`.*use a Loader"):
        mm.Collator("bytes", where=["score", ">", 1])


def test_a_chat_keeps_the_whole_answers_that_fit_and_is_refused_if_none_does():
    def chat(*words):
        return {"messages": [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(words)]}

    template = "{% for m in messages %}{{ m.content }}<eod>{% endfor %}"
    collator = mm.Collator("bytes", chat_template=template, seq_length=8, layout="bshd")
    assert collator([chat("q", "a", "r", "long answer")])["input_ids"].tolist() == [[113, 256, 97, 256]]
    assert collator(["a long text"])["input_ids"].tolist() == [list(b"a long t")]
    for sample in (chat("a long question", "a"), chat("q", "a long answer"), {"prompt": "12345678", "completion": "a"}):
        with pytest.raises(mm.DataError, match=r"Sample 1 .* no whole answer fits in `seq_length` 8"):
            collator([chat("q", "a"), sample])
    with pytest.raises(mm.DataError, match="its pair does not fit"):
        collator([{"prompt": "q", "chosen": "1234", "rejected": "5678"}])
    with pytest.raises(mm.RecipeError, match="auto or truncate"):
        mm.Collator("bytes", overlong="split")


def test_truncation_keeps_sep():
    batch = mm.Collator("codon", objective="mlm", mlm={"probability": 0}, seq_length=4)(["ATGTAAATGATG"])
    assert batch["input_ids"].tolist() == [[0, 19, 53, 1]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_masks_differ_by_rank_worker_and_epoch_and_agree_within_a_group():
    def masks(epoch, **place):
        collator = mm.Collator("codon", objective="mlm", topology=mm.Topology(dp_size=2, tp_size=2, **place))
        collator.set_epoch(epoch)
        loader = torch.utils.data.DataLoader(["ATG" * 300] * 4, collate_fn=collator, num_workers=2, timeout=120)
        return [tuple(batch["loss_mask"][0].tolist()) for batch in loader]

    first = masks(0)
    assert len({*first, *masks(1), *masks(0, dp_rank=1)}) == 12 and masks(0, tp_rank=1) == first


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "empty list"),
        ([[5], []], "Sample 1.*empty"),
        ([[5, 99]], "outside the vocabulary"),
        (["text"], "describes ids"),
        ([{"picture": 1}], "`input_ids`"),
        ([{"input_ids": [5], "labels": [5, 6]}], "1 ids, but its `labels` has 2"),
        ([[6], {"input_ids": [5, 6, 7], "labels": [X, 7, X]}], "Sample 1.*shifted by one token"),
    ],
)
def test_mistakes(samples, message):
    with pytest.raises(mm.DataError, match=message):
        mm.Collator(IDS)(samples)
