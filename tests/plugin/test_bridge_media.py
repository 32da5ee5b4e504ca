"""Trains tiny multimodal models of Megatron-Bridge under its own steps, all in one launch on two ranks.

The independent answer is the model's loss on what the processor makes of each record alone.
"""

import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from media_support import noise, saved, tone
from test_bridge import CP, MICRO_BATCH, PADDED, PP, TP, USE_PADDED_ROWS, assert_same_losses, pretrain, refusal_in
from trainer_support import losses_in

from megatron_mmdata.errors import RecipeError
from megatron_mmdata.plugin.bridge.model import Model
from megatron_mmdata.plugin.bridge.steps import ForwardStep

pytest.importorskip("torchvision")
pytest.importorskip("av")
import every_family
import families
import transformers as hf
from processor_support import chat, decoded_movie, noisy_movie, processor_output, recipe_of

pytestmark = [
    pytest.mark.megatron,
    pytest.mark.launch,
    pytest.mark.processor,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        not os.environ.get("MEGATRON_BRIDGE"), reason="MEGATRON_BRIDGE, a folder with Bridge, is not set"
    ),
    every_family.QUIET,
]
QWEN3_VL_STEP = {"step": "models.qwen_vl.qwen3_vl_step.forward_step"}
OMNI_STEP = {"step": "models.qwen_omni.qwen3_omni_step.forward_step"}
AUDIO_STEP = {"step": "training.audio_lm_step.forward_step"}
NEMOTRON_STEP = {"step": "training.nemotron_omni_step.forward_step"}
SEQUENCE_PARALLEL = {TP: 2, "model.sequence_parallel": True}
ONE_STEP = {"train.train_iters": 1}
ANSWERS = ("Noise.", "More of it.", "And these?", "It is a noise, and more of it.")
SOUND_OF_VIDEO = np.random.default_rng(0).integers(-9000, 9000, 32_000, np.int16)


def picture(width, height):
    return "image", saved(noise(width, height, width))


def sound(seconds):
    return "audio", tone(16_000, seconds)[0]


def video(samples=None):
    return "video", noisy_movie(8, (64, 64), samples)


class Family:
    """Writes a processor, records with the given files, and the inputs of each record alone."""

    def __init__(self, root, name, processor, config, files, **keys):
        self.name, self.folder, self.processor = name, root / name, processor
        for part in filter(None, (processor, config)):
            part.save_pretrained(self.folder / "model")
        self.records = [chat(*own, answer=answer) for own, answer in zip(files, ANSWERS * 2, strict=True)]
        recipe_of(self.folder, self.folder / "model", self.records)
        self._keys = {"processor": "model", "sources": "data.jsonl", "seq_length": 256, "align": 8} | keys

    def _run(self, name, rows, **keys):
        """A step is an epoch, whether two records share a row or each has its own."""
        (self.folder / f"{name}.yaml").write_text(yaml.safe_dump(self._keys | keys | {"max_bad": 0}))
        run = {"recipe": self.folder / f"{name}.yaml", "family": self.name, "folder": self.folder / "model"}
        run |= {"model.seq_length": self._keys["seq_length"], "model.num_layers": 2}
        return run | {"train.train_iters": 2, "train.global_batch_size": rows}

    def packed(self):
        return self._run("packed", 4, max_documents=2)

    def padded(self):
        return self._run("padded", 8, **PADDED)

    def without(self, *lines):
        names = [f"data.jsonl/data.jsonl:line {line}" for line in lines]
        return self._run(f"without_{len(lines)}", 8, **PADDED, exclude=names)

    def one_in_a_row(self):
        return self._run("single", 8, max_documents=1, pad="tight") | {MICRO_BATCH: 1}

    def saving(self):
        return {"checkpoint.save": self.folder / "saved", "checkpoint.save_interval": 1}

    def on_two_stages(self):
        """Resumes after the first step, since Megatron draws other weights at each pp."""
        return {"checkpoint.load": self.folder / "saved", "checkpoint.ckpt_step": 1, PP: 2}

    def alone(self, inputs_of):
        """Saves the model's inputs for each record, with the slots that predict its answer and the end of its turn."""
        samples = []
        for record in self.records:
            inputs = inputs_of(record)
            answer = record["messages"][-1]["content"][0]["text"]
            trained = len(self.processor.tokenizer.encode(answer + "<|im_end|>", add_special_tokens=False))
            end = inputs["input_ids"].shape[1] - 2  # the end of the turn and a newline predict nothing
            samples.append((inputs, torch.arange(end - trained, end)))
        torch.save(samples, self.folder / "alone.pt")
        return {"alone": self.folder / "alone.pt"}

    def processed(self, record):
        inputs = processor_output(self.processor, [record])
        del inputs["attention_mask"]
        return {name: torch.as_tensor(value) for name, value in inputs.items()}

    def with_plain_positions(self, record):
        inputs = self.processed(record)
        return inputs | {"position_ids": torch.arange(inputs["input_ids"].shape[1])[None]}


def qwen3_vl_runs(root):
    files = [[picture(60 + 20 * number, 70)] for number in range(4)]
    files += [[], [video()], [video(), picture(90, 130)], [picture(64, 64), picture(130, 64)]]
    family = Family(root, "qwen3_vl", *families.qwen3_vl(), files, video={"fps": 2})
    packed, padded = family.packed() | QWEN3_VL_STEP, family.padded() | QWEN3_VL_STEP
    return {
        "padded": padded | family.alone(family.processed),
        "padded tp": padded | {TP: 2},
        "padded cp": padded | {CP: 2},
        "packed": packed | family.saving(),
        "packed tp": packed | {TP: 2},
        # Under sequence parallelism, Bridge does not gather the gradients of the deepstack features.
        "packed first step": packed | SEQUENCE_PARALLEL | ONE_STEP,
        "packed cp": packed | {CP: 2, "step": "vlm"},
        "packed pp": packed | family.on_two_stages(),
    }


def qwen3_omni_runs(root):
    processor, config = every_family.build(*every_family.processor_types()["qwen3_omni_moe"])
    thinker = config.thinker_config
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"deepstack_visual_indexes": [], "patch_size": processor.image_processor.patch_size}
    thinker.vision_config.update(vision)
    thinker.audio_config.update(families.SOUND | {"output_dim": 32, "downsample_hidden_size": 4})
    heard = video(SOUND_OF_VIDEO)
    files = [[picture(60, 70)], [picture(120, 70)], [sound(0.7)], [sound(1.3), sound(0.5)]]
    files += [[], [video()], [heard], [sound(0.4), picture(90, 130)]]
    family = Family(root, "qwen3_omni", processor, config, files, video={"fps": 2}, seq_length=400)

    def inputs_of(record):
        movies = [data for kind, data in record["files"] if kind == "video"]
        if not movies:
            return family.processed(record)  # Bridge's model finds the positions itself
        frames, metadata = decoded_movie(movies[0])
        given = {"videos": [frames], "video_metadata": [metadata], "fps": 2, "do_sample_frames": True}
        is_heard = heard in record["files"]
        if is_heard:
            given |= {"audio": [SOUND_OF_VIDEO / np.float32(32768)]}
            given |= {"load_audio_from_video": True, "audio_from_video_indices": [0]}
        made = processor(text=[processor.apply_chat_template(record["messages"])], **given, return_tensors="pt")
        positions, _ = every_family.model_with_positions(config).get_rope_index(
            made["input_ids"],
            video_grid_thw=made["video_grid_thw"],
            attention_mask=made.pop("attention_mask"),
            use_audio_in_video=is_heard,
            audio_seqlens=made["feature_attention_mask"].sum(-1) if is_heard else None,
            second_per_grids=made["video_second_per_grid"],
        )
        return {name: value for name, value in made.items() if torch.is_tensor(value)} | {"position_ids": positions}

    padded = family.padded() | OMNI_STEP
    return {
        "padded": padded | family.alone(inputs_of) | family.saving(),
        "padded tp": padded | SEQUENCE_PARALLEL,
        "padded cp": padded | {CP: 2},
        "padded pp": padded | family.on_two_stages(),
        "padded vlm_step": padded | {"step": "vlm"},
        "refused packed": family.packed() | OMNI_STEP,
        "refused packed vlm_step": family.packed(),
        "refused cp vlm_step": family.padded() | {CP: 2},
        "refused sound": family.padded() | QWEN3_VL_STEP,
        "refused sound later": family.without(1) | QWEN3_VL_STEP | SEQUENCE_PARALLEL,
        "sound excluded": family.without(3, 4, 6, 7, 8) | QWEN3_VL_STEP,
        "refused overlap": padded | {"ddp.overlap_grad_reduce": True},
    }


def qwen2_audio_runs(root):
    processor, config = families.qwen2_audio()
    processor.feature_extractor = hf.WhisperFeatureExtractor(chunk_length=2)
    config.audio_config.max_source_positions = 100
    files = [[sound(0.3 + 0.2 * number)] for number in range(6)] + [[], [sound(0.4), sound(0.9)]]
    family = Family(root, "qwen2_audio", processor, config, files)
    packed = family.packed() | AUDIO_STEP
    return {
        "padded": family.padded() | AUDIO_STEP | family.alone(family.with_plain_positions),
        "packed": packed | {MICRO_BATCH: 1} | family.saving(),
        "packed pp": packed | family.on_two_stages(),
        "packed tp": packed | {TP: 2},
        "packed vlm_step": family.packed(),
        "refused cp": packed | {CP: 2},
        "refused cp vlm_step": family.packed() | {CP: 2},
    }


def nemotron_omni_runs(root):
    marks = {"image": "<image>", "video": "<video>", "audio": "<so_embedding>"}
    processor = hf.NemotronH_Omni_Reasoning_V3Processor(
        hf.NemotronH_Omni_Reasoning_V3ImageProcessor(min_num_patches=4, max_num_patches=64),
        hf.NemotronH_Omni_Reasoning_V3VideoProcessor(
            norm_mean=[0.5] * 3, norm_std=[0.5] * 3, video_target_num_patches=4
        ),
        families.tokenizer(more=[*marks.values(), "<img>", "</img>", "<so_start>", "<so_end>"]),
        hf.ParakeetFeatureExtractor(),
        chat_template=families.template(**marks),
    )
    files = [[picture(60, 70)], [picture(120, 70), picture(64, 64)], [sound(0.7)], [sound(1.3), sound(0.5)]]
    files += [[], [picture(70, 150)], [sound(0.8)], [sound(0.4), picture(90, 130)]]
    family = Family(root, "nemotron_omni", processor, None, files)

    def inputs_of(record):
        made = family.with_plain_positions(record)
        inputs = {name: made[name] for name in ("input_ids", "position_ids")}
        if "pixel_values" in made:  # the step rounds the media
            inputs |= {"images": made["pixel_values"].bfloat16(), "imgs_sizes": 16 * made["image_grid_hw"]}
            inputs["num_frames"] = torch.ones(len(made["image_grid_hw"]), dtype=torch.int64)
        if "input_features" in made:
            frames = made["input_features_mask"].sum(-1).tolist()
            lengths = [count if count % 8 else count + 1 for count in frames]  # else a placeholder gets no feature
            inputs |= {"sound_clips": made["input_features"].bfloat16(), "sound_length": torch.tensor(lengths)}
        return inputs

    packed = family.packed() | NEMOTRON_STEP
    return {
        "padded": family.padded() | NEMOTRON_STEP | family.alone(inputs_of),
        "packed": packed,
        "packed tp": packed | SEQUENCE_PARALLEL,
        "packed cp": packed | {CP: 2},
        "one in a row": family.one_in_a_row() | NEMOTRON_STEP,
    }


def gemma4_runs(root):
    processor, config = every_family.build(*every_family.processor_types()["gemma4"])
    processor.image_processor.max_soft_tokens = 70
    processor.video_processor.num_frames = 2
    config.vision_config = hf.Gemma4VisionConfig(
        **families.VISION, num_key_value_heads=2, head_dim=8, position_embedding_size=64
    )
    config.text_config.hidden_size = 32
    files = [[picture(60 + 20 * number, 70)] for number in range(7)] + [[]]
    family = Family(root, "gemma4", processor, config, files)
    config.text_config.use_bidirectional_attention = "vision"
    speech = Family(root / "speech", "gemma4", processor, config, [[sound(0.5)]] * 8)
    return {
        "padded": family.padded() | ONE_STEP | family.alone(family.with_plain_positions),
        "padded tp": family.padded() | ONE_STEP | {TP: 2},
        "refused packed": family.packed(),
        "refused mask": speech.packed(),
        "refused sound": speech.padded(),
    }


RUNS = {
    each.__name__.removesuffix("_runs"): each
    for each in (qwen3_vl_runs, qwen3_omni_runs, qwen2_audio_runs, nemotron_omni_runs, gemma4_runs)
}
REFUSALS = {
    "qwen3_omni: refused packed": f"takes no boundaries from packed rows.*Use {USE_PADDED_ROWS}",
    "qwen3_omni: refused packed vlm_step": f"Qwen3OmniModel takes no boundaries.*Use {USE_PADDED_ROWS}",
    "qwen3_omni: refused cp vlm_step": "cuts the labels.*Use `qwen3_omni_step.forward_step`",
    "qwen3_omni: refused sound": "The data has sound, which `.*qwen3_vl_step.forward_step` does not take",
    "qwen3_omni: refused sound later": "The data has sound, which `.*qwen3_vl_step.forward_step` does not take",
    "qwen3_omni: refused overlap": "lack sound or pictures, and `ddp.overlap_grad_reduce` hangs",
    "qwen2_audio: refused cp": "Neither it nor its models cut.*`model.context_parallel_size=1`",
    "qwen2_audio: refused cp vlm_step": "Qwen2AudioModel, nothing cuts.*`model.context_parallel_size=1`",
    "gemma4: refused packed": f"uses Megatron's own attention.*Use {USE_PADDED_ROWS}",
    "gemma4: refused mask": f"one mask for the whole row.*Use {USE_PADDED_ROWS}",
    "gemma4: refused sound": "The rows have sound, but Bridge's Gemma4VLModel takes no `input_features_mask`",
}


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    root = tmp_path_factory.mktemp("bridge_media")
    runs = {f"{family}: {name}": run for family, make in RUNS.items() for name, run in make(root).items()}
    return pretrain(root, 2, runs)


def test_every_layout_gives_the_loss_of_each_record_alone(printed):
    for family in RUNS:
        padded = printed[f"{family}: padded"]
        losses = losses_in(padded)
        alone = re.search(r"loss of each alone (\d+\.\d{8})", padded)
        assert alone and losses, padded
        assert losses[1] == pytest.approx(float(alone[1]), abs=2e-5), family
        for name, output in printed.items():
            if name.startswith(f"{family}: ") and name not in (*REFUSALS, "qwen3_omni: sound excluded"):
                steps = [2] if name.endswith(" pp") else [1] if name.endswith(" first step") else list(losses)
                assert_same_losses(output, {step: losses[step] for step in steps})
    assert len(losses_in(printed["qwen3_omni: sound excluded"])) == 2
    for name, reason in REFUSALS.items():
        assert re.search(reason, refusal_in(printed[name])), printed[name]


def test_qwen25_omni_is_refused_pictures_beside_video():
    """Bridge's model would give a video the features of a picture that comes after it."""
    model = Model("Qwen25OmniModel", frozenset({"pixel_values", "pixel_values_videos"}), False, has_thinker=True)
    step = ForwardStep(test_qwen25_omni_is_refused_pictures_beside_video)
    pictures = {"pixel_values": torch.ones(4, 3)}
    assert model.media_of(SimpleNamespace(media=pictures), step).keys() == {"pixel_values"}
    with pytest.raises(RecipeError, match="both pictures and video"):
        model.media_of(SimpleNamespace(media=pictures | {"pixel_values_videos": torch.ones(4, 3)}), step)
