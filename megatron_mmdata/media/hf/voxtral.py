"""This module adapts Voxtral's processor, whose call takes no sound.

Voxtral leaves its sounds to mistral-common, which takes them only inside a whole conversation. What it does is simple:
a sound is padded to whole windows, and each window gets the same number of placeholders.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..decode import ceil_div
from ..sound import Samples

START = "[BEGIN_AUDIO]"
FRAMES_PER_TOKEN = 8
"""The encoder makes one vector of two frames of features, and the projector one token of four vectors."""


class VoxtralCall:
    """A VoxtralCall is called as other processors are, and gives what Voxtral's `apply_chat_template` gives."""

    def __init__(self, processor: Any) -> None:
        self.feature_extractor = processor.feature_extractor
        self.tokenizer = processor.tokenizer
        self.audio_token = processor.audio_token

    def __call__(self, text: Sequence[str], audio: Sequence[Samples], **options: Any) -> dict[str, Any]:
        extractor = self.feature_extractor
        tokens_per_window = extractor.nb_max_frames // FRAMES_PER_TOKEN
        features = []
        expansions = []
        for samples in audio:
            windows = max(1, ceil_div(len(samples), extractor.n_samples))
            padded = np.pad(samples, (0, windows * extractor.n_samples - len(samples)))
            made = extractor(
                padded, sampling_rate=extractor.sampling_rate, padding=True, truncation=False, return_tensors="pt"
            )
            features.append(made["input_features"].reshape(extractor.feature_size, windows, -1).transpose(0, 1))
            expansions.append(START + self.audio_token * (windows * tokens_per_window))

        remaining = iter(expansions)
        expanded = []
        for sample in text:
            first, *others = sample.replace(START, "").split(self.audio_token)
            expanded.append(first + "".join(next(remaining) + piece for piece in others))
        ids = self.tokenizer(expanded, padding=True, return_tensors="pt")
        return {**ids, "input_features": torch.cat(features)}
