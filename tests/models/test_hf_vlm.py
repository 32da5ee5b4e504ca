"""Tiny vision-language models from Transformers: our batches against their own processors'."""

import json

import pytest
import torch
from media_support import flat, noise, saved
from support import one_pass, recipe_for

import megatron_mmdata as mm

transformers = pytest.importorskip("transformers")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TEXT |= {"vocab_size": 49160, "initializer_range": 0.3}
PICTURES = {"wide.png": noise(150, 70, 1), "tall.png": noise(60, 110, 2), "small.png": noise(20, 30, 3)}
CHATS = [
    (["wide.png"], "What is it?", "Noise."),
    (["tall.png", "small.png"], "And these?", "More of it."),
    ([], "Hello", "Hi!"),
]


def template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ {image!r} if part.type == 'image' else part.text }}}}"
        "{% endfor %}<|im_end|>\n{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )


def tokenizer_with(*tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_special_tokens({"additional_special_tokens": list(tokens)})
    return tokenizer


def llava():
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=28)
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(
        images, tokenizer_with("<image>"), chat_template=template("<image>\n"), **options
    )
    vision = transformers.CLIPVisionConfig(**{**TEXT, "num_hidden_layers": 2}, image_size=28, patch_size=14)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_index=49152
    )
    return processor, transformers.LlavaForConditionalGeneration(config)


def qwen():
    class ImagesOnly(transformers.Qwen2VLProcessor):
        """Its video processor needs torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            return None

    tokenizer = tokenizer_with("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56 * 56, "longest_edge": 112 * 84})
    marks = template("<|vision_start|><|image_pad|><|vision_end|>")
    processor = ImagesOnly(images, tokenizer, None, chat_template=marks)
    ids = {
        f"{name}_token_id": 49152 + number
        for number, name in enumerate(("vision_start", "vision_end", "image", "video"))
    }
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    return processor, transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=TEXT | rope, vision_config=vision, **ids)
    )


def their_loss(processor, model):
    total = count = 0
    for names, question, answer in CHATS:
        asked = [{"role": "user", "content": [*({"type": "image"} for _ in names), {"type": "text", "text": question}]}]
        answered = [*asked, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        texts = (
            processor.apply_chat_template(asked, add_generation_prompt=True),
            processor.apply_chat_template(answered),
        )
        prompt, inputs = (
            processor(text=text, images=[PICTURES[n] for n in names] or None, return_tensors="pt") for text in texts
        )
        labels = inputs["input_ids"].clone()
        labels[0, : prompt["input_ids"].shape[1]] = labels[0, -1] = -100
        total += model(**inputs, labels=labels).loss.item() * (labels >= 0).sum().item()
        count += (labels >= 0).sum().item()
    return total / count


@pytest.mark.parametrize("make", [llava, qwen])
def test_the_same_loss_as_with_the_models_own_processor(tmp_path, make):
    torch.manual_seed(0)
    processor, model = make()
    processor.image_processor.save_pretrained(tmp_path / "model")
    processor.tokenizer.chat_template = processor.chat_template
    processor.tokenizer.save_pretrained(tmp_path / "model")
    if make is llava:
        processor.save_pretrained(tmp_path / "model")
    for name, picture in PICTURES.items():
        (tmp_path / name).write_bytes(saved(picture))
    mark = "<image>\n" if make is llava else "<image>"
    records = [
        {
            "image": names,
            "conversations": [
                {"from": "human", "value": mark * len(names) + question},
                {"from": "gpt", "value": answer},
            ],
        }
        for names, question, answer in CHATS
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    expected, folder = their_loss(processor, model.eval()), str(tmp_path / "model")
    for layout, rows in (("thd", 1), ("bshd", 3)):
        recipe = recipe_for(
            tmp_path / "a.json", folder, image={"processor": folder}, seq_length=128, layout=layout, max_bad=0
        )
        [batch] = one_pass(recipe, micro_batch_size=rows)
        inputs, _ = mm.get_batch(None, "hf", batch, device="cpu")
        assert model(**inputs).loss.item() == pytest.approx(expected, abs=1e-5)
    if make is qwen:
        theirs, _ = model.model.get_rope_index(**inputs)
        real = batch.attention_mask.expand(3, -1, -1)
        assert torch.equal(batch.media["mrope_position_ids"][real], theirs[real])


def test_three_axis_positions_restart_in_each_document(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 1}'
    )
    (tmp_path / "a.png").write_bytes(flat(1, (84, 56)))
    (tmp_path / "a.jsonl").write_text('{"image": "a.png", "text": "a"}\n' * 2)
    [batch] = one_pass(recipe_for(tmp_path / "a.jsonl", image={"processor": str(tmp_path)}, seq_length=16))
    document = [[0, 0, 0, 0, 0, 0, 3, 4], [0, 0, 0, 1, 1, 1, 3, 4], [0, 1, 2, 0, 1, 2, 3, 4]]
    assert batch.media["mrope_position_ids"].tolist() == [[axis * 2] for axis in document]
    assert batch.media["image_grid_thw"].tolist() == [[1, 4, 6]] * 2


def test_siglip(tmp_path):
    processor = transformers.SiglipImageProcessorPil(size={"height": 32, "width": 48})
    processor.save_pretrained(tmp_path)
    (tmp_path / "a.png").write_bytes(saved(PICTURES["wide.png"]))
    (tmp_path / "a.jsonl").write_text('{"image": "a.png", "text": "a"}')
    with pytest.raises(mm.RecipeError, match=r"Add `image\.tokens`"):
        mm.Stream(recipe_for(tmp_path / "a.jsonl", image={"processor": str(tmp_path)}))
    [batch] = one_pass(recipe_for(tmp_path / "a.jsonl", image={"processor": str(tmp_path), "tokens": 6}))
    theirs = processor(PICTURES["wide.png"], return_tensors="pt")["pixel_values"]
    assert torch.allclose(batch.media["pixel_values"], theirs, atol=1e-6)
