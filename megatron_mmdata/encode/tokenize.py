"""Tokenizes Examples. This is the only place where BOS and EOS are added.

`ExampleTokenizer.tokenize` is the general path. `tokenize_column` is the fast path for a column of plain texts or of
ids, which runs no Python for each record. Both add BOS and EOS with `_add_delimiters`, by the rules in `_rules`.
"""

import contextlib
import itertools
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..chat.messages import Turn
from ..errors import RecipeError, shown
from ..examples.coordinates import may_mark_figures
from ..examples.example import Attachment, Example, ExampleBatch, Form, IdArray, Ids, Mask, Text
from ..examples.fields import Kind, kind_of_type
from ..examples.media import marks_of
from ..examples.read import outside_vocabulary, shared_start
from ..formats.records import not_utf8, taken
from ..media.base import Modality
from ..recipe.sections import NO_MASK, Source
from ..recipe.specs import IndexSpec
from ..tokenize.base import UNTRAINED, Tokenizer, any_of, as_array, escape_special, string_buffers
from .documents import Documents, Lengths, MediaTable, PlacedAttachment, Statistics, starts_of
from .interleaver import Interleaver
from .markers import markers_of
from .padding import Padding
from .rendered import RenderedText, closing_tokens
from .tokenized import ID_BITS, Tokenized, has_placeholder_id

MAX_SAMPLE_CHARACTERS = 200
MAX_BLANK_TOKENS = 3
"""So many tokens of white space may follow the end token of a text that spells it out."""
UNMASKED_FORMS = (Form.DOCUMENT, Form.STORED)
"""Examples of these forms may be plain text, which is stored in the vocabulary's narrow type."""
CLS_SEP_FORMS = (Form.DOCUMENT, Form.MEDIA_ONLY, Form.EXTRAS_ONLY)
"""Examples of these forms keep CLS and SEP if they are cut."""


class Delimiters(NamedTuple):
    """Delimiters are the ids that a recipe puts around a text: BOS or CLS before it, and EOS or SEP after it."""

    head: int | None
    tail: int | None
    are_cls_sep: bool
    """This says whether they are CLS and SEP, which a document keeps if it is cut."""
    answer_tail: int | None
    """This follows the answer to a prompt. By default it is the token at which the model stops generating."""
    after_head: tuple[int, ...]
    """These follow the head, if it is only the first of the ids that the tokenizer puts before a text."""

    @property
    def head_length(self) -> int:
        return 0 if self.head is None else 1 + len(self.after_head)


def delimiters_of(spec: IndexSpec, tokenizer: Tokenizer) -> Delimiters:
    """Returns the delimiters by the recipe's `objective`, `bos` and `eos`, which default to what the model expects."""
    vocabulary = tokenizer.vocabulary
    has_cls = spec.objective == "mlm" or tokenizer.always_adds_cls_sep
    usual = (vocabulary.cls_id, vocabulary.sep_id) if has_cls else (tokenizer.added_bos(), tokenizer.document_end_id())
    head, tail = usual
    if spec.bos is None:
        if head is None and spec.processor_adds_bos:
            head = tokenizer.bos_id()
    elif spec.objective == "causal":
        head = _chosen_id("bos", spec.bos, tokenizer.bos_id() if spec.bos is True else None, tokenizer)
    answer_tail = vocabulary.sep_id if has_cls else vocabulary.eod_id
    if spec.eos is not None:
        tail = answer_tail = _chosen_id("eos", spec.eos, answer_tail, tokenizer)
    are_cls_sep = has_cls and head is not None and (head, tail) == usual
    after_head = tokenizer.added_prefix()[1:] if head == tokenizer.added_bos() and not has_cls else ()
    return Delimiters(head, tail, are_cls_sep, answer_tail, after_head)


def id_of(key: str, token: str | int, tokenizer: Tokenizer) -> int:
    """Returns the id of the token, or checks the id, that a recipe's `key` gives."""
    number = tokenizer.token_id(token) if isinstance(token, str) else token
    if number is None:
        raise RecipeError(
            f"`{key}` is {shown(token)}, which is no single token of `tokenizer` {tokenizer.name!r}. "
            "Give one of its tokens, or an id."
        )
    size = tokenizer.vocabulary.size
    if number >= size:
        raise RecipeError(
            f"`{key}` is {number}, outside the vocabulary (0 to {size - 1}). Use an id that the model has."
        )
    return number


def _chosen_id(key: str, given: bool | str | int, own: int | None, tokenizer: Tokenizer) -> int | None:
    """Returns the id for `bos` or `eos`. True means the tokenizer's `own`, and false means none."""
    if given is False:
        return None
    if given is not True:
        return id_of(key, given, tokenizer)
    if own is None:
        raise RecipeError(
            f"`{key}` is true, but `tokenizer` {tokenizer.name!r} names no {key.upper()} token. Give a token or an id."
        )
    return own


@dataclass(frozen=True, kw_only=True)
class _Rule:
    """A _Rule says what goes around the Examples of one Form."""

    head: int | None = None
    tail: int | None = None
    """These two have the bit UNTRAINED if they are not trained on."""
    after_head: tuple[int, ...] = ()
    """These come with the head, and are trained on if it is."""
    media_after: int | None = None
    """Media that is not interleaved goes first or, if the sequence starts with this id, right after the head."""
    keeps_empty: bool = True
    """If this is false, an Example that has no tokens and is not interleaved stays empty, and loses its media."""
    if_untrained: str | None = None
    """If an Example must have a label, this is the cause for one that has none."""


def _rules(spec: IndexSpec, tokenizer: Tokenizer, delimiters: Delimiters) -> dict[Form, _Rule]:
    head = delimiters.head
    tail = delimiters.tail
    no_label = "it has no token to train on"
    # A sequence model's CLS counts as a part of the prompt.
    before_prompt = None if tokenizer.always_adds_cls_sep else head
    chat_head = tokenizer.bos_id() if spec.processor_adds_bos else None
    filler = tokenizer.vocabulary.pad_id if head is None and tail is None else tail
    rules = {
        Form.DOCUMENT: _Rule(head=head, tail=tail, media_after=head, keeps_empty=False),
        Form.COMPLETION: _Rule(
            head=_untrained(head), tail=delimiters.answer_tail, media_after=before_prompt, if_untrained=no_label
        ),
        Form.CHAT: _Rule(head=_untrained(chat_head), if_untrained="it has no turn by the assistant to train on"),
        Form.VERBATIM: _Rule(media_after=before_prompt, if_untrained=no_label),
        Form.STORED: _Rule(media_after=head, keeps_empty=False),
        Form.MEDIA_ONLY: _Rule(head=_untrained(head), tail=_untrained(tail), media_after=head),
        Form.EXTRAS_ONLY: _Rule(head=_untrained(head), tail=_untrained(filler)),
    }
    return {form: replace(rule, after_head=delimiters.after_head) for form, rule in rules.items()}


def _untrained(token: int | None) -> int | None:
    return None if token is None else token | UNTRAINED


class _Way(NamedTuple):
    """A _Way is all that decides how an Example is tokenized. Those of one Way are tokenized together."""

    form: Form
    is_interleaved: bool
    has_special_tokens: bool


class ExampleTokenizer:
    """An ExampleTokenizer makes the Documents of one source. Threads may use it side by side."""

    def __init__(self, spec: IndexSpec, source: Source, tokenizer: Tokenizer, modalities: Sequence[Modality]) -> None:
        if source.untrained and not tokenizer.marks_untrained:
            raise RecipeError(f"`untrained` is for `tokenizer: dna`, not {tokenizer.name!r}. Change one of the two.")
        self.delimiters = delimiters_of(spec, tokenizer)
        self._rules = _rules(spec, tokenizer, self.delimiters)
        self._source = source
        self._modalities = modalities
        self._tokenizer = tokenizer.for_indexing()
        self._vocabulary = tokenizer.vocabulary
        self._placeholder_ids = [each.token_id for each in modalities if each.token_id < tokenizer.vocabulary.size]
        self._column_way = _Way(Form.DOCUMENT, False, source.special_strings == "tokens")
        self._tokenizer_for(self._column_way)  # so that a tokenizer with no special strings is refused at the start
        self.markers = {} if source.special_strings == "text" else markers_of(spec, tokenizer, modalities)
        """These special tokens, by id, are tokens wherever a question, an answer or a caption spells them out."""
        self._rendered_text = self._rendered_prompt = None
        if source.special_strings is None and tokenizer.reads_special_strings:
            self._rendered_text = RenderedText(tokenizer, self._placeholder_ids)
            self._rendered_prompt = RenderedText(tokenizer, [*self._placeholder_ids, *self.markers])
        self._padding = Padding(tokenizer, self.delimiters.head, self.delimiters.tail)

    def tokenize(self, batch: ExampleBatch) -> Documents:
        """Returns a document for each record. One that has several Examples gets a break before each but the first."""
        records = np.array(batch.records, np.int64)
        all_examples = self._with_markers(self._with_rendered_marked(batch), batch.records)
        numbers_by_way = _numbers_by_way(all_examples)
        ways = list(numbers_by_way)

        groups = []
        for way, numbers in numbers_by_way.items():
            examples = [all_examples[number] for number in numbers]
            groups.append((numbers, self._tokenize_alike(way, examples, records[numbers])))
        sequences = self._merged(groups)

        # A bad Example spoils its record, and the first of them gives the cause.
        bad = dict(batch.bad)
        for number, cause in sorted(sequences.bad.items()):
            bad.setdefault(batch.records[number], cause)
        if sequences.bad:
            sequences = sequences.without(np.isin(records, list(bad)))

        has_running_text = sequences.has_inner_padding or self._has_masked_letters(ways)
        turns: dict[int, list[list[Turn]]] = {}
        for record, example in zip(batch.records, batch.examples, strict=True):
            if example.turns is not None:
                turns.setdefault(record, []).append(example.turns)
        units = (example.grounded.unit_of_objects for example in batch.examples if example.grounded)
        statistics = replace(
            sequences.statistics,
            missing_media=batch.missing_media,
            unit_of_objects=next(filter(None, units), None),
            turns=turns,
        )
        documents = Documents(
            tokens=sequences.tokens,
            lengths=sequences.lengths,
            bad=bad,
            has_cls_sep=all(way.form in CLS_SEP_FORMS and self.delimiters.are_cls_sep for way in ways),
            all_trained=not sequences.has_masks,
            is_splittable=any(example.is_splittable for example in batch.examples) or has_running_text,
            is_text_only=all(way == self._column_way for way in ways),
            kept=batch.extras.kept,
            weights=batch.extras.weights,
            statistics=statistics,
        )
        if sequences.media:
            patterns = [placed.attachment.pattern for placed in sequences.media]
            documents = documents.with_placeholders(MediaTable.of(sequences.media), patterns, self._modalities)
        return documents.joined_by_record(records, batch.record_count)

    def tokenize_column(self, column: pa.Array) -> Documents:
        """Returns what `tokenize` would for records that hold only this text, or these ids."""
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if kind_of_type(column.type) is Kind.IDS:
            return self._column_documents(self._without_padding(self._read_id_column(column)))
        way = self._column_way
        strings, bad = _as_strings(column)
        is_rendered = self._rendered_text.among(strings) if self._rendered_text else np.zeros(len(strings), bool)
        if is_rendered.any():
            groups = []
            for has_special_tokens in np.unique(is_rendered).tolist():
                numbers = np.flatnonzero(is_rendered == has_special_tokens)
                own_way = way._replace(has_special_tokens=has_special_tokens)
                groups.append((numbers.tolist(), self._tokenize_texts(own_way, taken(strings, numbers))))
            sequences = self._merged(groups)
        else:
            sequences = self._tokenize_texts(way, strings)
        return replace(
            self._column_documents(sequences.with_bad(bad)),
            has_cls_sep=self.delimiters.are_cls_sep,
            is_splittable=self._has_masked_letters([way]),
            is_text_only=not is_rendered.any(),
        )

    def may_be_grounded(self, captions: pa.LargeStringArray) -> bool:
        """Returns whether some captions may have markers or coordinates, which `tokenize_column` takes for words."""
        if self._source.coordinates:
            return True
        text = string_buffers(captions)[0].tobytes().decode(errors="replace")
        return may_mark_figures(text) or bool(self.markers and self._marker.search(text))

    def _tokenize_texts(self, way: _Way, strings: pa.LargeStringArray) -> Tokenized:
        sequences, _ = self._add_delimiters(self._tokenize_strings(way, strings), way)
        return sequences

    def _with_rendered_marked(self, batch: ExampleBatch) -> Sequence[Example]:
        """Returns the Examples, with `has_special_tokens` set for those that a template has plainly rendered."""
        if self._rendered_text is None or self._rendered_prompt is None:
            return batch.examples
        examples = list(batch.examples)
        rendered_prompts = set()
        for number, example in enumerate(examples):
            if example.form is Form.DOCUMENT and self._rendered_text.is_text_of(example):
                examples[number] = example._replace(has_special_tokens=True)
            elif example.form is Form.COMPLETION and self._rendered_prompt.is_text_of(example):
                rendered_prompts.add(batch.records[number])
        if rendered_prompts:  # The two answers of a pair must read their prompt alike.
            for number, record in enumerate(batch.records):
                if record in rendered_prompts:
                    examples[number] = examples[number]._replace(has_special_tokens=True)
        return examples

    def _with_markers(self, examples: Sequence[Example], records: Sequence[int]) -> Sequence[Example]:
        """Returns the Examples, in which captions, prompts and answers have their markers as tokens, as a chat has."""
        if not self.markers:
            return examples
        marked_records = set()
        for record, example in zip(records, examples, strict=True):
            if not example.has_special_tokens and (example.form is Form.COMPLETION or _is_caption(example)):
                texts = [part.text for part in example.parts if isinstance(part, Text)]
                if any(map(self._marker.search, texts)):
                    marked_records.add(record)

        result = list(examples)
        for number, example in enumerate(examples):
            if records[number] in marked_records:  # The two answers of a pair must read their prompt alike.
                parts = [
                    part._replace(text=escape_special(part.text, self._no_marker)) if isinstance(part, Text) else part
                    for part in example.parts
                ]
                result[number] = example._replace(parts=parts, is_interleaved=True, has_special_tokens=True)
        return result

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        return any_of(self.markers.values())

    @cached_property
    def _no_marker(self) -> re.Pattern[str]:
        """This matches the special strings that stay text."""
        special = {*self._tokenizer.special_tokens().values(), *marks_of(self._tokenizer, self._modalities).values()}
        return any_of(special - set(self.markers.values()))

    def _without_padding(self, stored: Tokenized) -> Tokenized:
        """Removes the padding at the ends of stored ids, and takes the labels from any inside them."""
        if self._source.mask == NO_MASK:
            return stored
        ids = stored.tokens & np.uint32(ID_BITS) if stored.has_masks else stored.tokens
        padding = self._padding.find(ids, stored.lengths)
        if padding is None:
            return stored
        if padding.is_inner.any():
            tokens = stored.tokens.astype(np.uint32)
            tokens[padding.is_inner] |= UNTRAINED
            stored = replace(stored, tokens=tokens, has_masks=True, has_inner_padding=not stored.has_masks)
        owners = np.searchsorted(stored.lengths.cumsum(), np.flatnonzero(padding.is_outer), side="right")
        lengths = stored.lengths - np.bincount(owners, minlength=len(stored.lengths))
        return replace(stored, tokens=stored.tokens[~padding.is_outer], lengths=lengths)

    def _column_documents(self, sequences: Tokenized) -> Documents:
        sequences = sequences.with_bad(self._with_placeholder_ids(sequences))
        is_bad = np.zeros(len(sequences.lengths), bool)
        is_bad[list(sequences.bad)] = True
        sequences = sequences.without(is_bad)
        return Documents(
            tokens=sequences.tokens,
            lengths=sequences.lengths,
            bad=sequences.bad,
            all_trained=not sequences.has_masks,
            is_splittable=sequences.has_inner_padding,
            statistics=sequences.statistics,
        )

    def _read_id_column(self, column: pa.Array) -> Tokenized:
        lengths = np.asarray(pc.list_value_length(column).fill_null(0), np.int64)
        flat = column.flatten()
        ids = flat.fill_null(0).to_numpy()
        is_wrong = (ids < 0) | (ids >= np.int64(self._vocabulary.size))
        if flat.null_count:
            is_wrong |= np.asarray(flat.is_null())
        bad = {}
        for number, place in _first_in_each(is_wrong, lengths).items():
            is_null = not flat[place].is_valid
            bad[number] = "one of its ids is null" if is_null else outside_vocabulary(ids[place], self._vocabulary.size)
        return Tokenized(ids.astype(self._vocabulary.dtype), lengths, bad=bad)

    def _tokenize_alike(self, way: _Way, examples: Sequence[Example], records: IdArray) -> Tokenized:
        """Tokenizes Examples of one Way, adds BOS and EOS, and says where their media goes."""
        rule = self._rules[way.form]
        if way.is_interleaved:
            bodies = self._interleaver.tokenize(examples)
        elif way.form is Form.COMPLETION:
            bodies = self._tokenize_completions(way, examples, records)
        else:
            bodies = self._tokenize_parts(way, examples)
        if way.form in (Form.STORED, Form.VERBATIM) and not way.has_special_tokens:
            bodies = self._without_padding(bodies)
        text_tokens = len(bodies.tokens) if way.form in (Form.DOCUMENT, Form.COMPLETION) else 0

        leading_media = [] if way.is_interleaved else _attachments_of(examples)
        if leading_media or way.form not in UNMASKED_FORMS:
            bodies = replace(bodies, has_masks=True)
        sequences, got_head = self._add_delimiters(bodies, way)

        if way.is_interleaved:
            media = _placed_after_head(bodies, got_head, rule)
        else:
            sequences = sequences.with_bad(self._with_placeholder_ids(sequences))
            media = _placed_first(leading_media, sequences, rule)
        sequences = replace(sequences, media=media, statistics=replace(bodies.statistics, text_tokens=text_tokens))
        if rule.if_untrained:
            sequences = sequences.with_bad(dict.fromkeys(_without_labels(sequences), rule.if_untrained))
        return sequences

    def _add_delimiters(self, bodies: Tokenized, way: _Way) -> tuple[Tokenized, Mask]:
        """Returns the sequences with BOS and EOS around them, and which of them got a BOS."""
        rule = self._rules[way.form]
        dtype = np.uint32 if bodies.has_masks else self._vocabulary.dtype
        count = len(bodies.lengths)
        if rule.head is None and rule.tail is None:
            return replace(bodies, tokens=bodies.tokens.astype(dtype, copy=False)), np.zeros(count, bool)

        is_delimited = np.ones(count, bool) if rule.keeps_empty or way.is_interleaved else bodies.lengths > 0
        gets_head = is_delimited & (rule.head is not None)
        gets_tail = is_delimited & (rule.tail is not None)
        # Text that spells out special tokens may have its delimiters already.
        if way.has_special_tokens:
            closers = [] if rule.tail is None else [rule.tail]
            if closers and way.form is Form.COMPLETION:  # an answer may end with any of its template's stop tokens
                closers += closing_tokens(self._tokenizer)
            has_tail = self._ends_with(bodies, closers)
            gets_tail &= ~has_tail
            if rule.head is not None:
                is_only_tail = has_tail & (bodies.lengths == 1)  # BOS and EOS may be one token
                gets_head &= (bodies.first_ids() != rule.head & ID_BITS) | is_only_tail

        lengths = bodies.lengths.copy()
        lengths[gets_head] += 1 + len(rule.after_head)
        lengths[gets_tail] += 1
        ends = lengths.cumsum()
        tokens = np.empty(int(lengths.sum()), dtype)
        is_body = np.ones(len(tokens), bool)
        added = [] if rule.tail is None else [(rule.tail, ends[gets_tail] - 1)]
        if rule.head is not None:
            head_places = (ends - lengths)[gets_head]
            for offset, token in enumerate([rule.head, *rule.after_head]):
                added.append((token | rule.head & UNTRAINED, head_places + offset))
        for token, places in added:
            tokens[places] = token
            is_body[places] = False
        tokens[is_body] = bodies.tokens
        return replace(bodies, tokens=tokens, lengths=lengths), gets_head

    def _ends_with(self, bodies: Tokenized, tokens: Sequence[int]) -> Mask:
        """Returns whether each sequence ends with one of these tokens. White space may follow, except after a SEP."""
        skipped = np.zeros(len(bodies.lengths), np.int64)
        last_tokens = bodies.last_tokens(skipped)
        for _ in range(MAX_BLANK_TOKENS if tokens and not self.delimiters.are_cls_sep else 0):
            candidates = [token for token in np.unique(last_tokens).tolist() if 0 <= token < self._vocabulary.size]
            blanks = [token for token in candidates if token not in tokens and self._is_blank(token)]
            if not blanks:
                break
            skipped += np.isin(last_tokens, blanks)
            last_tokens = bodies.last_tokens(skipped)
        return np.isin(last_tokens, tokens)

    def _is_blank(self, token: int) -> bool:
        return self._tokenizer.spells_text and self._tokenizer.bytes_of(token).isspace()

    def _tokenize_parts(self, way: _Way, examples: Sequence[Example]) -> Tokenized:
        """Tokenizes each Text on its own, and strings it together with the Ids."""
        parts: list[Text | Ids] = []
        owners = []
        for number, example in enumerate(examples):
            for part in example.parts:
                if isinstance(part, Text | Ids):
                    parts.append(part)
                    owners.append(number)

        texts = [part.text for part in parts if isinstance(part, Text)]
        pieces = self._tokenize_strings(way, as_array(texts)) if texts else self._nothing()
        if len(texts) < len(parts):
            of_texts = iter(pieces.split())
            arrays = [part.ids if isinstance(part, Ids) else next(of_texts) for part in parts]
            lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
            pieces = replace(pieces, tokens=np.concatenate(arrays), lengths=lengths)

        masked = [number for number, part in enumerate(parts) if part.trained is not True]
        if masked:
            tokens = pieces.tokens.astype(np.uint32)
            ends = pieces.lengths.cumsum()
            for number in masked:
                own = tokens[ends[number] - pieces.lengths[number] : ends[number]]
                np.bitwise_or(own, np.uint32(UNTRAINED), out=own, where=np.logical_not(parts[number].trained))
            pieces = replace(pieces, tokens=tokens, has_masks=True)
        lengths = np.bincount(np.array(owners, np.int64), pieces.lengths, len(examples)).astype(np.int64)
        return replace(pieces, lengths=lengths)

    def _tokenize_completions(self, way: _Way, examples: Sequence[Example], records: IdArray) -> Tokenized:
        """Tokenizes each prompt together with its answer, since a token may reach across the joint.

        An answer starts where the ids first differ from those of the prompt alone. The two answers of a pair start at
        the earlier of their places.
        """
        prompts = []
        wholes = []
        for example in examples:
            texts = [part for part in example.parts if isinstance(part, Text)]
            prompts.append("".join(part.text for part in texts if not part.trained))
            wholes.append("".join(part.text for part in texts))
        distinct_prompts = list(dict.fromkeys(prompts))
        encoded = Tokenized(*self._tokenizer_for(way).encode(as_array([*distinct_prompts, *wholes]))).split()
        ids_of_prompt = dict(zip(distinct_prompts, encoded, strict=False))
        sequences = [ids.astype(np.uint32) for ids in encoded[len(distinct_prompts) :]]

        answer_starts: dict[int, int] = {}
        for record, prompt, ids in zip(records.tolist(), prompts, sequences, strict=True):
            start = shared_start(ids_of_prompt[prompt], ids)
            answer_starts[record] = min(start, answer_starts.get(record, start))
        for record, ids in zip(records.tolist(), sequences, strict=True):
            ids[: answer_starts[record]] |= UNTRAINED
        return Tokenized.of_masked(sequences)

    def _tokenize_strings(self, way: _Way, strings: pa.LargeStringArray) -> Tokenized:
        ids, lengths = self._tokenizer_for(way).encode(strings)
        if way.form is not Form.DOCUMENT:
            return Tokenized(ids, lengths)

        statistics = Statistics(text_tokens=len(ids))
        bad = {}
        if self._vocabulary.unknown_id is not None:
            unknown = np.flatnonzero(ids == self._vocabulary.unknown_id)
            if len(unknown):
                owners = np.searchsorted(lengths.cumsum(), unknown, side="right")
                bad = self._unreadable(strings, np.bincount(owners, minlength=len(lengths)) / np.maximum(lengths, 1))
        if self._source.untrained:
            ids = ids.astype(np.uint32)
            ids[self._tokenizer.untrained(strings, self._source.untrained)] |= UNTRAINED
        return Tokenized(ids, lengths, has_masks=bool(self._source.untrained), bad=bad, statistics=statistics)

    def _unreadable(self, strings: pa.LargeStringArray, unknown_shares: NDArray[np.float64]) -> dict[int, str]:
        """Returns the cause for each string that the tokenizer cannot read."""
        causes = {}
        for number in self._tokenizer.unreadable(strings, unknown_shares):
            advice = self._tokenizer.advice(strings[number].as_py()[:MAX_SAMPLE_CHARACTERS]).removesuffix(".")
            causes[number] = f"{unknown_shares[number]:.0%} of its tokens are unknown (UNK) to the tokenizer. {advice}"
        return causes

    def _has_masked_letters(self, ways: Sequence[_Way]) -> bool:
        """Returns whether the source's `untrained` has masked some DNA, which is running text all the same."""
        return bool(self._source.untrained) and self._column_way in ways

    def _with_placeholder_ids(self, sequences: Tokenized) -> dict[int, str]:
        """Returns the cause for each sequence that has a placeholder's id, which the model would take for media."""
        if not self._placeholder_ids:
            return {}
        ids = sequences.tokens & np.uint32(ID_BITS) if sequences.has_masks else sequences.tokens
        places = _first_in_each(np.isin(ids, self._placeholder_ids), sequences.lengths)
        return {number: has_placeholder_id(ids[place]) for number, place in places.items()}

    def _merged(self, groups: Sequence[tuple[Sequence[int], Tokenized]]) -> Tokenized:
        """Puts the sequences of several groups in the order of their numbers."""
        if not groups:
            return self._nothing()
        if len(groups) == 1:
            return groups[0][1]
        sequences: dict[int, IdArray] = {}
        bad: dict[int, str] = {}
        media: list[PlacedAttachment] = []
        for numbers, group in groups:
            sequences.update(zip(numbers, group.split(), strict=True))
            bad.update({numbers[own]: cause for own, cause in group.bad.items()})
            media += [placed._replace(document=numbers[placed.document]) for placed in group.media]
        in_order = [sequences[number] for number in range(len(sequences))]
        return Tokenized(
            tokens=np.concatenate(in_order),
            lengths=np.fromiter(map(len, in_order), np.int64, len(in_order)),
            has_masks=any(group.has_masks for _, group in groups),
            has_inner_padding=any(group.has_inner_padding for _, group in groups),
            bad=bad,
            media=sorted(media, key=lambda placed: placed.document),
            statistics=Statistics(text_tokens=sum(group.statistics.text_tokens for _, group in groups)),
        )

    def _nothing(self) -> Tokenized:
        return Tokenized(np.empty(0, self._vocabulary.dtype), np.empty(0, np.int64))

    def _tokenizer_for(self, way: _Way) -> Tokenizer:
        return self._matching_tokenizer if way.has_special_tokens else self._tokenizer

    @cached_property
    def _matching_tokenizer(self) -> Tokenizer:
        if not self._tokenizer.reads_special_strings:
            raise RecipeError(
                f"`special_strings` is tokens, but `tokenizer` {self._tokenizer.name!r} has no special strings. "
                "Remove the key."
            )
        return self._tokenizer.matching_special()

    @cached_property
    def _interleaver(self) -> Interleaver:
        if not self._tokenizer.reads_special_strings:
            raise RecipeError(
                f"Source {self._source.name!r} has media among its text, which `tokenizer` {self._tokenizer.name!r} "
                "cannot place. Use one for text."
            )
        return Interleaver(self._tokenizer, self._modalities)


def _is_caption(example: Example) -> bool:
    """Returns whether an Example is a text about its media. A web page, which may mention any token, is none."""
    is_document = example.form is Form.DOCUMENT and not example.is_splittable
    return is_document and any(isinstance(part, Attachment) for part in example.parts)


def _numbers_by_way(examples: Sequence[Example]) -> dict[_Way, list[int]]:
    """Groups the numbers of some Examples by their Way. Neighbours are mostly alike, so it goes run by run."""
    numbers: dict[_Way, list[int]] = {}
    start = 0
    for key, run in itertools.groupby(examples, operator.attrgetter(*_Way._fields)):
        end = start + len(list(run))
        numbers.setdefault(_Way(*key), []).extend(range(start, end))
        start = end
    return numbers


def _as_strings(column: pa.Array) -> tuple[pa.LargeStringArray, dict[int, str]]:
    """Returns a column of text as strings, and the cause for each that is not UTF-8. Those and the nulls are empty."""
    if pa.types.is_fixed_size_binary(column.type):
        unpadded = [(value or b"").rstrip(b"\0") for value in column.to_pylist()]
        column = pa.array(unpadded, pa.large_binary())
    raw = column.cast(pa.large_binary())
    if raw.null_count:  # `fill_null` imports pandas, so it is called only if it must be
        raw = raw.fill_null(b"")
    with contextlib.suppress(pa.ArrowInvalid):
        return raw.cast(pa.large_string()), {}

    strings = []
    bad = {}
    for number, value in enumerate(raw.to_pylist()):
        try:
            strings.append(value.decode())
        except UnicodeDecodeError as error:
            strings.append("")
            bad[number] = not_utf8(error).cause
    return as_array(strings), bad


def _first_in_each(is_found: Mask, lengths: Lengths) -> dict[int, int]:
    """Returns the first place at which `is_found` holds, for each sequence that has one."""
    places = np.flatnonzero(is_found)
    numbers, firsts = np.unique(np.searchsorted(lengths.cumsum(), places, side="right"), return_index=True)
    return dict(zip(numbers.tolist(), places[firsts].tolist(), strict=True))


def _attachments_of(examples: Sequence[Example]) -> list[tuple[int, Attachment]]:
    """Returns each attachment with the number of its Example."""
    return [
        (number, part)
        for number, example in enumerate(examples)
        for part in example.parts
        if isinstance(part, Attachment)
    ]


def _placed_first(media: Sequence[tuple[int, Attachment]], sequences: Tokenized, rule: _Rule) -> list[PlacedAttachment]:
    """Places media at the start of its sequence, after the BOS or CLS that the rule allows."""
    if not media:
        return []
    first_ids = sequences.first_ids().tolist()
    head_lengths = np.minimum(1 + len(rule.after_head), sequences.lengths).tolist()
    return [
        PlacedAttachment(number, head_lengths[number] if first_ids[number] == rule.media_after else 0, attachment)
        for number, attachment in media
        if rule.keeps_empty or sequences.lengths[number]
    ]


def _placed_after_head(bodies: Tokenized, got_head: Mask, rule: _Rule) -> list[PlacedAttachment]:
    """Returns the places of interleaved media once a BOS has been added. Media also follows one that the text has."""
    head_length = 1 + len(rule.after_head)
    own_heads = np.minimum(head_length, bodies.lengths) * (bodies.first_ids() == rule.media_after)
    return [
        placed._replace(position=placed.position + head_length)
        if got_head[placed.document]
        else placed._replace(position=max(placed.position, int(own_heads[placed.document])))
        for placed in bodies.media
    ]


def _without_labels(sequences: Tokenized) -> list[int]:
    """Returns the numbers of the sequences that have no label. A first token is one only if media comes before it."""
    is_label = sequences.tokens < UNTRAINED
    is_filled = sequences.lengths > 0
    starts_with_text = is_filled.copy()
    starts_with_text[[placed.document for placed in sequences.media if placed.position == 0]] = False
    starts = starts_of(sequences.lengths)
    is_label[starts[starts_with_text]] = False
    has_label = np.zeros(len(starts), bool)
    has_label[is_filled] = np.logical_or.reduceat(is_label, starts[is_filled])
    return np.flatnonzero(~has_label).tolist()
