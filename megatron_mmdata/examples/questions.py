"""Reads question-and-answer sets, which have no agreed form, as the words of a question and of its answer.

{"question": "Sum?", "answer": 4}                                Sum?                  4
{"question": "Pet?", "answers": ["cat", "dog", "cat"]}           Pet?                  cat
{"question": "Pet?", "choices": ["ant", "cat"], "answer": 1}     Pet?\\nA. ant\\nB. cat  B. cat
{"context": "A cat.", "question": "Pet?", "answers": {"text": ["cat"]}}    A cat.\\nPet?    cat
"""

import ast
import contextlib
import enum
import numbers
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..errors import shown
from ..formats.json import parse
from ..formats.records import Bad
from .fields import MISSING, Record, Schema, is_empty, is_list_of_texts, look_up, required

QUESTION_FIELDS = ("question", "query", "problem")
QUESTION_FIELDS_OF_MEDIA = (*QUESTION_FIELDS, "prompt", "instruction", "context")
"""In a record with media, the last three are questions too. NeMo's speech manifests have `context`."""
OPEN_ANSWER_FIELDS = ("response", "output", "solution", "multiple_choice_answer", "answer", "answers")
"""These are in the order of preference. A worked `solution` ends with the `answer`, and VQAv2's long name is that of
the commonest among its `answers`."""
CHOSEN_ANSWER_FIELDS = ("answer", "answerkey", "correct_choice_idx", "answer_index", "answer_idx", "label")
"""These say which of the choices is right."""
CHOICE_FIELDS = ("choices", "options", "candidates")
CHOICE_PREFIXES = ("", "choice_", "option_")
"""Some tables have a column for each choice, which is called by its letter after one of these."""
CONTEXT_FIELDS = ("context", "passage", "hint")
EXCHANGE_FIELDS = ("qa", "qas", "qa_pairs", "questions", "texts", "dialog", "dialogue", "turns")
"""Such a field may be a list in which each item has a question and its answer, under a pair of these keys."""
KEYS_OF_EXCHANGE = (("question", "answer"), ("question", "answers"), ("q", "a"), ("user", "assistant"))
KEYS_OF_ANSWER = ("answer", "text", "value")
"""An answer that is a mapping has its words under one of these."""
LETTERS = string.ascii_uppercase
LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
LEADING_LETTER = re.compile(r"\(?([A-Z])[.):] +")
MAX_LITERAL_CHARACTERS = 1 << 16


class Choice(NamedTuple):
    label: str
    text: str

    def __str__(self) -> str:
        return f"{self.label}. {self.text}"


class Pointer(enum.Enum):
    """A Pointer is a way in which an answer says which choice is right."""

    TEXT = enum.auto()
    LABEL = enum.auto()
    FROM_ZERO = enum.auto()
    FROM_ONE = enum.auto()


@dataclass(frozen=True, kw_only=True)
class QuestionFields:
    """QuestionFields names the fields of a record that has one question."""

    question: str
    answer: str
    contexts: tuple[str, ...] = ()
    """These go before the question."""
    choices: tuple[str, ...] = ()
    """This is one field with all the choices, or a field for each."""
    pointer: Pointer = Pointer.TEXT
    classes: tuple[str, ...] = ()
    """If the answers are stored as the numbers of classes, these are their names."""

    @property
    def names(self) -> list[str]:
        return [self.answer, self.question, *self.contexts, *self.choices]

    def words(self, record: Record) -> tuple[str, str]:
        """Returns a record's question, with its context and its choices, and its answer, which may be empty."""
        question = required(record, self.question)
        if not isinstance(question, str):
            raise Bad(f"its {self.question!r} is {shown(question)}, which is not a string")
        contexts = [_context(name, look_up(record, name)) for name in self.contexts]
        choices = self._choices(record)
        # Some sets repeat the choices within the question.
        is_listed = all(
            re.search(rf"\b{re.escape(label)}[.):] *{re.escape(text)}", question) for label, text in choices
        )
        lines = [*contexts, question, *([] if is_listed else map(str, choices))]

        given = self._answer(record)
        answer = words_of_answer(given)
        if choices and answer:
            chosen = _pointed_at(choices, answer, self.pointer)
            if chosen is None:
                raise Bad(f"its {self.answer!r} is {shown(given)}, which is none of its {len(choices)} choices")
            answer = str(chosen)
        return "\n".join(filter(None, lines)), answer

    def with_pointer_of(self, records: Sequence[Record]) -> "QuestionFields":
        """Returns these fields with the pointer that fits the most records. A single "2" could be any of them."""
        fits: Counter[Pointer] = Counter()
        are_numbers = False
        for record in records:
            with contextlib.suppress(Bad):
                given = self._answer(record)
                are_numbers = isinstance(given, numbers.Integral)
                choices = self._choices(record)
                fits.update(each for each in Pointer if _pointed_at(choices, words_of_answer(given), each))
        preferred = [Pointer.FROM_ZERO, *Pointer] if are_numbers else list(Pointer)
        return replace(self, pointer=max(preferred, key=lambda each: fits[each]))

    def _answer(self, record: Record) -> object:
        given = required(record, self.answer)
        if not self.classes or not isinstance(given, int):
            return given
        return self.classes[given] if 0 <= given < len(self.classes) else ""  # -1 is a hidden answer

    def _choices(self, record: Record) -> list[Choice]:
        values = [look_up(record, name) for name in self.choices]
        if len(values) == 1:
            return _choices_in(self.choices[0], values[0])
        return [Choice(label, str(value)) for label, value in zip(LETTERS, values, strict=False) if _is_given(value)]


def find_question(schema: Schema) -> QuestionFields | None:
    """Returns the fields of a question and its answer that lie side by side, by their usual names or the source's."""
    source = schema.source
    has_media = schema.has_media
    for parent in dict.fromkeys(map(schema.parent_of, schema.kinds)):
        present = schema.fields_within(parent, any_kind=True)
        questions = _among(present, QUESTION_FIELDS_OF_MEDIA if has_media else QUESTION_FIELDS)
        if source.prompt:
            questions = [name for name in present.values() if name == source.prompt]
        if not questions or not any(isinstance(value, str) for value in schema.first_values(questions[0])):
            continue
        choices = _choice_fields(present)
        usual_answers = [*(CHOSEN_ANSWER_FIELDS if choices else ()), *OPEN_ANSWER_FIELDS]
        if has_media:
            usual_answers.append("label")  # ChartQA's is the answer, but beside a text it is usually a class
        answers = [source.completion] if source.completion else _among(present, usual_answers)
        answer = next((name for name in answers if _holds_answers(schema, name, bool(choices))), None)
        if answer is None:
            continue
        contexts = tuple(name for name in _among(present, CONTEXT_FIELDS) if name not in (questions[0], answer))
        classes = schema.class_names.get(answer, ())
        fields = QuestionFields(
            question=questions[0], answer=answer, contexts=contexts, choices=choices, classes=classes
        )
        return fields.with_pointer_of(schema.first_records(fields.names)) if choices else fields
    return None


def words_of_answer(value: object) -> str:
    """Returns the words of an answer. Of several, which different people gave, it returns the commonest."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, numbers.Real):
        return str(value)
    if isinstance(value, Mapping):
        for key in KEYS_OF_ANSWER:
            if value.get(key) is not None:
                return words_of_answer(value[key])
    if isinstance(value, list | np.ndarray):
        votes = Counter(filter(None, (words_of_answer(item) for item in value if item is not None)))
        return votes.most_common(1)[0][0] if votes else ""
    raise Bad(f"its answer {shown(value)} is not a string, a number or a list of them")


def as_calls(answer: str, record: Record) -> list[dict[str, object]] | None:
    """Returns an answer as a turn of tool calls if it is their JSON and the record has tools, as in xLAM."""
    if not answer.startswith("[{") or is_empty(look_up(record, "tools")):
        return None
    calls = parse(answer)
    if isinstance(calls, list) and all(
        isinstance(call, dict) and call.keys() >= {"name", "arguments"} for call in calls
    ):
        return [{"role": "assistant", "tool_calls": calls}]
    return None


def _among(present: Mapping[str, str], usual_names: Sequence[str]) -> list[str]:
    return [present[name] for name in usual_names if name in present]


def _is_given(value: object) -> bool:
    return not is_empty(value) and value == value  # pandas writes NaN for an empty cell


def _holds_answers(schema: Schema, name: str, has_choices: bool) -> bool:
    """Returns whether some of a field's first values are answers. Numbers in a `label` are classes or ratings."""
    if name in schema.class_names:
        return True
    for value in schema.first_values(name):
        with contextlib.suppress(Bad):
            first = value[0] if isinstance(value, list | np.ndarray) and len(value) else value
            is_class = name.lower().endswith("label") and not has_choices and not isinstance(first, str)
            if words_of_answer(value) and not is_class:
                return True
    return False


def _context(name: str, value: object) -> str:
    if value is MISSING or not _is_given(value):
        return ""
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise Bad(f"its {name!r} is {shown(value)}, which is not text (write the question with `map`)")
    return "\n".join(map(str, texts))


# Several questions in one record


def find_exchanges(schema: Schema) -> tuple[str, ...]:
    """Returns the field that has a list of questions with their answers, or else the two lists that have them apart."""
    for parent in dict.fromkeys(map(schema.parent_of, schema.kinds)):
        present = schema.fields_within(parent, any_kind=True)
        questions = _among(present, ("questions", "question", "user"))
        answers = _among(present, ("answers", "answer", "assistant"))
        if questions and answers and any(map(is_list_of_texts, schema.first_values(questions[0]))):
            return questions[0], answers[0]
        for name in _among(present, EXCHANGE_FIELDS):
            items = [value[0] for value in schema.first_values(name) if isinstance(value, list) and value]
            if items and all(isinstance(item, Mapping) and _exchange_of(item) for item in items):
                return (name,)
    return ()


def exchanges_in(record: Record, fields: Sequence[str]) -> list[dict[str, str]]:
    """Returns the exchanges in the fields that `find_exchanges` gave, without the questions that have no answer."""
    lists = []
    for name in fields:
        value = required(record, name)
        if not isinstance(value, list | np.ndarray):
            raise Bad(f"its {name!r} is {shown(value)}, which is not a list")
        lists.append(value)
    if len(lists[0]) != len(lists[-1]):
        raise Bad(f"it has {len(lists[0])} questions, but {len(lists[-1])} answers")
    exchanges = []
    for items in zip(*lists, strict=True):
        exchange = items if len(items) == 2 else _exchange_of(items[0])
        if not exchange or not isinstance(exchange[0], str):
            raise Bad(f"{shown(items[0])} is not a question with its answer")
        answer = words_of_answer(exchange[1])
        if answer:
            exchanges.append({"user": exchange[0], "assistant": answer})
    return exchanges


def _exchange_of(item: object) -> tuple[object, object] | None:
    """Returns the question and the answer in one item of a list, or None if it lacks one."""
    values = {str(key).lower(): value for key, value in item.items()} if isinstance(item, Mapping) else {}
    for question_key, answer_key in KEYS_OF_EXCHANGE:
        if values.get(question_key) is not None and values.get(answer_key) is not None:
            return values[question_key], values[answer_key]
    return None


# Choices


def _choice_fields(present: Mapping[str, str]) -> tuple[str, ...]:
    listed = _among(present, CHOICE_FIELDS)
    if listed:
        return (listed[0],)
    for prefix in CHOICE_PREFIXES:
        names = [prefix + letter for letter in LETTERS.lower()]
        count = next(number for number, name in enumerate([*names, ""]) if name not in present)
        if count > 1:
            return tuple(_among(present, names[:count]))
    return ()


def _choices_in(name: str, given: object) -> list[Choice]:
    """Returns the choices in a list, in a mapping by their labels, or in ARC's two lists `label` and `text`."""
    if is_empty(given):
        return []
    value = given
    if isinstance(given, str) and len(given) <= MAX_LITERAL_CHARACTERS:  # MMMU stores Python's spelling of a list
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(given)
    labels: Sequence[object] = LETTERS
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        labels, value = value.get("label") or LETTERS, value["text"]
    elif isinstance(value, Mapping):
        filled = {label: text for label, text in value.items() if text is not None}
        labels, value = list(filled), list(filled.values())
    are_words = isinstance(value, list | np.ndarray) and all(isinstance(item, str | numbers.Real) for item in value)
    if not isinstance(value, list | np.ndarray) or not are_words or len(value) > len(labels):
        raise Bad(f"its {name!r} is {shown(given)}, which is not a list of up to {len(LETTERS)} choices")

    choices = [Choice(str(label), str(text)) for label, text in zip(labels, value, strict=False)]
    leads = [LEADING_LETTER.match(text) for _, text in choices]
    if all(lead and lead[1] == label for lead, (label, _) in zip(leads, choices, strict=True)):
        return [Choice(label, LEADING_LETTER.sub("", text, count=1)) for label, text in choices]
    return choices


def _pointed_at(choices: Sequence[Choice], answer: str, pointer: Pointer) -> Choice | None:
    answer = answer.strip()
    if pointer is Pointer.TEXT:
        unlettered = LEADING_LETTER.sub("", answer, count=1) if LEADING_LETTER.match(answer) else answer
        found = [choice for choice in choices if choice.text.strip() in (answer, unlettered)]
    elif pointer is Pointer.LABEL:
        letter = LETTER.fullmatch(answer)
        found = [choice for choice in choices if choice.label.upper() == (letter[1] if letter else answer).upper()]
    else:
        first = 0 if pointer is Pointer.FROM_ZERO else 1
        found = [choice for number, choice in enumerate(choices, first) if answer == str(number)]
    return found[0] if found else None
