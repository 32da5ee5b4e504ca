"""From ids back to text, for any tokenizer."""

from ..tokenize.base import Tokenizer


class Detokenizer:
    """A Detokenizer offers a tokenizer's decoding methods under the names that the reports use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.name = tokenizer.decode_token
        self.text = tokenizer.decode
        self.stretches = tokenizer.decode_pieces


def detokenizer_of(tokenizer: Tokenizer) -> Detokenizer:
    return Detokenizer(tokenizer)
