"""Pretrains a masked language model on packed rows: codons, proteins or text.

Megatron's BertModel takes no packed rows, so this is the GPT stack with bidirectional attention.
"""

from functools import partial

from common import language_model, pretrain
from pretrain_gpt import forward_step

if __name__ == "__main__":
    pretrain(partial(language_model, causal=False), forward_step)
