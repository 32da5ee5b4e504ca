"""Finds a model's markers: the special tokens that belong among the words of a question or an answer.

`<|box_start|>` is one, and must become its token. `<|im_end|>` is none, since a record that mentions it must not end a
turn. No file of a model lists its markers, so a token has to pass three tests:

1. Nothing else has a use for it. It has no role in the tokenizer, and neither the chat template nor a processor writes
   it or its partner.
2. It encloses something, since the vocabulary has its partner, or else it names a place, as `<loc0123>` does.
3. Its name does not speak of turns or of media. A template does not spell out all the tokens that a model has for them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..chat.renderer import template_source
from ..media.base import Modality
from ..recipe.specs import IndexSpec
from ..tokenize.base import Tokenizer

OPENING_WORDS = frozenset({"start", "begin", "bos"})
CLOSING_WORDS = frozenset({"end", "eos", "/"})
PLACE = re.compile(r"\b(b?box|point|quad|poly|polygon|grounding|ref|objects?|loc|seg|patch index|coord)\b")
TURN_OR_MEDIA = re.compile(
    r"\b(im|s|turn|text|sentence|utterance|message|header|role|inst|sys|system|developer|user|human|assistant|model|bot"
    r"|tools?|function|observation|response|think|thinking|thought|channel|fim|pad|unused|reserved"
    r"|image|img|vision|visual|video|vid|frame|slice|tile|audio|speech|sound|tts|media)\b"
)
_WORD = re.compile(r"[^\W\d_]+|/")


def markers_of(spec: IndexSpec, tokenizer: Tokenizer, modalities: Sequence[Modality]) -> dict[int, str]:
    """Returns the markers among a tokenizer's special tokens, by id."""
    special = tokenizer.special_tokens()
    if not special:
        return {}
    vocabulary = tokenizer.vocabulary
    role_ids = {vocabulary.eod_id, vocabulary.pad_id, vocabulary.mask_id, vocabulary.unknown_id, tokenizer.bos_id()}
    role_ids.update(modality.token_id for modality in modalities)
    written = [template_source(spec, tokenizer), tokenizer.tool_template()]
    written += [modality.wrapped_mark or modality.mark for modality in modalities]
    written += [token for name, token in tokenizer.named_tokens().items() if not PLACE.search(" ".join(_words(name)))]
    all_written = "\n".join(filter(None, written))

    ids_by_subject = defaultdict(list)
    for token_id, token in special.items():
        ids_by_subject[_subject_of(token)].append(token_id)

    markers = {}
    for subject, ids in ids_by_subject.items():
        tokens = {token_id: special[token_id] for token_id in ids}
        if (
            not subject
            or TURN_OR_MEDIA.search(subject)
            or not (_are_partners(tokens.values()) or PLACE.search(subject))
        ):
            continue
        if role_ids.isdisjoint(ids) and not any(token in all_written for token in tokens.values()):
            markers.update(tokens)
    return markers


def _words(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def _subject_of(token: str) -> str:
    """Returns what a token is about. That is "box" for `<box>`, `</box>`, `<|box_start|>` and `<|end_of_box|>`."""
    return " ".join(word for word in _words(token) if word not in OPENING_WORDS | CLOSING_WORDS and word != "of")


def _are_partners(tokens: Iterable[str]) -> bool:
    """Returns whether some tokens of one subject close it, and others do not."""
    return {CLOSING_WORDS.isdisjoint(_words(token)) for token in tokens} == {True, False}
