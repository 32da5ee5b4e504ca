"""Every processor of the installed Transformers gives its own ids and tensors, or is refused with the reason.

`MMDATA_WRITE_FAMILIES=1` writes the results into the manual's table.
"""

import functools
import inspect
import os
import re
from pathlib import Path

import pytest
import torch
from media_support import noise, saved, tone
from support import one_pass

import megatron_mmdata as mm

pytest.importorskip("torchvision")
pytest.importorskip("av")
import every_family
import families
import transformers
from processor_support import alone, chat, inputs_of, noisy_movie, processor_output, recipe_of

pytestmark = [
    pytest.mark.processor,
    pytest.mark.filterwarnings("ignore"),  # Many processors warn about their own defaults.
]

PAGE = Path(__file__).parents[2] / "docs" / "data" / "families.md"
TYPES = every_family.processor_types()
MUST_WORK = ("glm4v", "glm46v", "minicpmv4_6", "ernie4_5_vl_moe", "qwen3_vl", "qwen3_omni_moe", "gemma4")
PER_TOKEN = ("input_ids", "token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")


@functools.cache
def files_of(kind, rate):
    """Returns two items that differ in every size."""
    if kind == "image":
        return [(kind, saved(noise(*size, seed))) for seed, size in enumerate([(130, 77), (590, 830)])]
    if kind == "audio":
        return [(kind, tone(rate, seconds)[0]) for seconds in (0.53, 1.4)]
    return [(kind, noisy_movie(8, (96, 64))), (kind, noisy_movie(12, (64, 112)))]


def assert_equal(ours, theirs, name):
    if isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text: f"{name}: {text}")
    else:
        assert len(ours) == len(theirs), name
        for one, other in zip(ours, theirs, strict=True):
            assert_equal(torch.as_tensor(one), torch.as_tensor(other), name)


def model_positions(config, made):
    """Returns the positions that the family's model gives to what its processor made, or None if it only counts."""
    model = every_family.model_with_positions(config)
    if model is None:
        return None
    given = dict(made)
    if "feature_attention_mask" in made:
        given["audio_seqlens"] = made["feature_attention_mask"].sum(-1)
    given["second_per_grids"] = made.get("video_second_per_grid")
    wanted = inspect.signature(model.get_rope_index).parameters
    if "mm_token_type_ids" in wanted and "mm_token_type_ids" not in made:
        return None
    return model.get_rope_index(**{name: value for name, value in given.items() if name in wanted})[0][:, 0]


def recipe_for(folder, records, keywords):
    return recipe_of(folder, folder / "model", records, seq_length=65_536, processor_kwargs=keywords)


def compare(folder, processor, config, records, keywords):
    """Compares each record alone, and then all of them packed in one micro-batch."""
    recipe = recipe_for(folder, records, keywords)
    batches = alone(recipe)
    made = [processor_output(processor, [record], keywords) for record in records]
    for batch, theirs in zip(batches, made, strict=True):
        ours = inputs_of(batch)
        for name in theirs.keys() - {"attention_mask"}:
            assert_equal(ours[name], theirs[name], name)

    [packed] = one_pass(recipe, micro_batch_size=1)
    order = [int(document.rpartition(" ")[2]) - 1 for document in packed.documents]
    ours = inputs_of(packed)
    for place, number in enumerate(order):
        is_own = packed.document_index.flatten() == place
        for name in made[number].keys() & PER_TOKEN:
            assert_equal(ours[name].flatten()[is_own], made[number][name][0], name)
        positions = model_positions(config, made[number])
        if positions is not None:
            assert ours["position_ids"][1:].flatten(1)[:, is_own].tolist() == positions.tolist()
    if "mrope_position_ids" in packed.media:
        [middle] = one_pass(recipe, topology=mm.Topology(pp_rank=1, pp_size=3))
        assert not any(value.numel() for name, value in middle.media.items() if "pixel" in name or "features" in name)
        for name in packed.media.keys() & {"mrope_position_ids", "image_grid_thw", "video_grid_thw"}:
            assert_equal(middle.media[name], packed.media[name], name)
    if "pixel_values_videos" in made[0] and type(processor).__name__.startswith("Nemotron"):  # It takes one sample.
        together = {"pixel_values_videos": torch.cat([made[number]["pixel_values_videos"] for number in order])}
    else:
        together = processor_output(processor, [records[number] for number in order], keywords)
    for name in together.keys() - {"attention_mask", *PER_TOKEN}:
        assert_equal(ours[name], together[name], f"packed {name}")


def result_for(folder, processor, config, kind, keywords):
    """Returns the table's cell for one kind of media. It has two records of one item, and a record of both."""
    first, second = files_of(kind, every_family.sampling_rate(processor))
    records = [chat(first), chat(second), chat(first, second)]
    try:
        compare(folder, processor, config, records, keywords)
    except mm.RecipeError as error:
        return refusal_in(error)
    except mm.DataError as error:
        if "1 of its 3 samples are bad" not in str(error):
            raise
        with pytest.raises(ValueError) as theirs:
            processor_output(processor, records[2:], keywords)
        assert str(theirs.value)[:30] in str(error)
        compare(folder, processor, config, records[:2], keywords)
        return "equal, one in a record"
    needs_frames = kind == "video" and every_family.package_of(type(processor)) in every_family.STACKS_VIDEOS
    return "equal, with `video.frames`" if needs_frames else "equal"


def refusal_in(error):
    """Returns the reason of a refusal, without the details that change from version to version."""
    reason = re.search(r"cannot be used for \w+: (.*)", str(error), re.DOTALL)
    if not reason:
        raise error
    return "refused: " + re.split(r", as | \(|\.", reason[1])[0]


def keywords_for(name, processor):
    """Returns keywords with which a family takes videos as short as ours."""
    if name.startswith("glm"):
        return {}
    if name in every_family.STACKS_VIDEOS or getattr(getattr(processor, "video_processor", None), "num_frames", None):
        return {"videos_kwargs": {"num_frames": 4, "fps": None, "do_sample_frames": True}}
    if name in ("qwen2_5_omni", "qwen3_omni_moe"):
        return {"videos_kwargs": {"fps": 2, "do_sample_frames": True}}
    return {}


def row_for(name, folder):
    try:
        built = every_family.build(*TYPES[name])
    except (ImportError, TypeError) as error:  # It needs a package that is not installed, or a model of its own.
        assert name in every_family.NOT_OFFLINE or transformers.__version__ not in PAGE.read_text(), error
        return None
    for part in built:
        part.save_pretrained(folder / "model")
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    processor.chat_template = built[0].chat_template  # A few do not load theirs.
    if name == "hyperclovax_vision_v2":  # It is loaded with the splitting rule of its own tokenizer class.
        processor.tokenizer.save_pretrained(folder / "model")
    kinds = every_family.kinds_of(processor)
    keywords = keywords_for(name, processor)
    cells = dict.fromkeys(every_family.KINDS, "")
    try:
        stream = mm.Stream(recipe_for(folder, [chat()], keywords))  # While it lives, others share its probes.
    except mm.RecipeError as error:
        cells[kinds[0]] = refusal_in(error)
    else:
        cells |= {kind: result_for(folder, processor, built[1], kind, keywords) for kind in kinds}
        del stream
    return f"| `{name}` | {' | '.join(cells.values())} |".replace("|  |", "| |").replace("|  |", "| |")


@pytest.mark.parametrize("name", sorted(TYPES.keys() - {"voxtral", *every_family.NO_DEFAULT_MODEL}))
def test_a_family_is_equal_to_its_processor_or_refused(name, tmp_path):
    row = row_for(name, tmp_path)
    assert name not in MUST_WORK or "refused" not in row
    lines = PAGE.read_text().splitlines()
    listed = [line for line in lines if line.startswith(f"| `{name}` |")]
    if os.environ.get("MMDATA_WRITE_FAMILIES"):
        rows = sorted({line for line in lines if line.startswith("| `")} - {*listed} | {row} - {None})
        PAGE.write_text("\n".join([*(line for line in lines if not line.startswith("| `")), *rows, ""]))
    elif f"Transformers {transformers.__version__}" in PAGE.read_text():  # Another version has other families.
        assert listed == ([row] if row else [])


def test_a_token_that_the_processor_fills_in_beside_the_mark_is_refused(tmp_path):
    processor, config = every_family.build(*TYPES["hyperclovax_vision_v2"])
    processor.tokenizer.add_tokens([processor.video_duration_token], special_tokens=True)
    processor.chat_template = families.template(video=f"{processor.video_duration_token} s\n{processor.video_token}")
    for part in (processor, config):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(mm.RecipeError, match=r"replaces the .*duration.* that its chat template writes"):
        mm.Stream(recipe_for(tmp_path, [chat(files_of("video", None)[0])], {}))
