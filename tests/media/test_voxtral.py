"""Voxtral as it is published, with only a tekken.json, against its processor with mistral-common's tokenizer."""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torchvision")
pytest.importorskip("av")
pytestmark = pytest.mark.processor

SPECIAL_TOKENS = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 5: "[AVAILABLE_TOOLS]"}
SPECIAL_TOKENS |= {6: "[/AVAILABLE_TOOLS]", 7: "[TOOL_RESULTS]", 8: "[/TOOL_RESULTS]", 9: "[TOOL_CALLS]", 11: "<pad>"}
SPECIAL_TOKENS |= {10: "[IMG]", 12: "[IMG_BREAK]", 13: "[IMG_END]", 14: "[PREFIX]", 15: "[MIDDLE]", 16: "[SUFFIX]"}
SPECIAL_TOKENS |= {17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]", 19: "[TOOL_CONTENT]"}
SPECIAL_TOKENS |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}


def save_model(folder):
    """Writes the files that the released model has, with a vocabulary of bytes."""
    import transformers

    transformers.VoxtralConfig().save_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(feature_size=128).to_dict()
    (folder / "preprocessor_config.json").write_text(json.dumps(extractor | {"processor_class": "VoxtralProcessor"}))
    names = [SPECIAL_TOKENS.get(rank, f"<SPECIAL_{rank}>") for rank in range(40)]
    pieces = [base64.b64encode(bytes([byte])).decode() for byte in range(256)]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 296, "default_num_special_tokens": 40}
    spectrogram = {"num_mel_bins": 128, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r"\s?\S+|\s+", "version": "v7", **sizes},
        "vocab": [{"rank": rank, "token_bytes": piece, "token_str": None} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)],
        "audio": {"sampling_rate": 16_000, "frame_rate": 12.5, "chunk_length_s": 30.0},
    }
    tekken["audio"]["audio_encoding_config"] = spectrogram
    (folder / "tekken.json").write_text(json.dumps(tekken))


def compare(folder):
    import torch
    import transformers
    from media_support import tone
    from processor_support import alone, chat, inputs_of, recipe_of
    from support import X, one_pass

    save_model(folder / "model")
    processor = transformers.AutoProcessor.from_pretrained(folder / "model")
    assert type(processor.tokenizer).__name__ == "MistralCommonBackend"
    short, long = (("audio", tone(16_000, seconds)[0]) for seconds in (1.3, 31))
    records = [chat(short), chat(long), chat(short, long)]
    recipe = recipe_of(folder, folder / "model", records, seq_length=4096)
    features = []
    for number, (batch, record) in enumerate(zip(alone(recipe), records, strict=True)):
        question, answer = record["messages"]
        paths = iter(sorted(folder.glob(f"{number}-*")))
        for part in question["content"]:
            if part["type"] == "audio":
                part["base64"] = base64.b64encode(next(paths).read_bytes()).decode()
        theirs = processor.apply_chat_template([question])
        reply = [*processor.tokenizer.encode(answer["content"][0]["text"], add_special_tokens=False), 2]
        ours = inputs_of(batch)
        assert ours["input_ids"][0].tolist() == theirs["input_ids"][0].tolist() + reply
        assert batch.labels[batch.labels != X].tolist() == reply
        assert torch.equal(ours["input_features"], theirs["input_features"])
        features.append(theirs["input_features"])

    [packed] = one_pass(recipe)
    order = [int(document.rpartition(" ")[2]) - 1 for document in packed.documents]
    assert torch.equal(packed.media["input_features"], torch.cat([features[number] for number in order]))


def test_voxtral_is_equal_to_its_processor(tmp_path):
    """Transformers notes at its import whether mistral-common is there, so this needs a process of its own."""
    if not os.environ.get("MISTRAL_COMMON"):
        pytest.skip("MISTRAL_COMMON is not set")
    paths = [str(Path(__file__).parents[1]), *sys.path, os.environ["MISTRAL_COMMON"]]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, __file__, str(tmp_path)], env=environment, check=True, timeout=240)


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
