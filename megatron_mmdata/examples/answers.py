"""Reads post-training records: a conversation, a prompt with its completion, a preference pair, or segments.

The fine-tuning tools put more fields beside those, such as `system`, `tools`, `history` and `label`. Each of them is
either used or reported as unused.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..chat.messages import Turn, as_number, fit_arguments, is_message, parsed, tools_of, turns_of
from ..errors import shown
from ..formats.json import parse
from ..formats.records import Bad
from .example import Example
from .fields import (
    USUAL_CHAT_FIELDS,
    FieldsBeside,
    Kind,
    Record,
    is_empty,
    is_null,
    kind_of_value,
    last_part,
    present,
    required,
)
from .masks import LOSS_MASKS
from .read import ExampleReader, shared_start

COMPLETIONS_OF_PROMPT = {
    "prompt": ("completion", "response", "output"),
    "instruction": ("output", "response", "completion"),
    "query": ("response", "completion"),
    "question": ("completion",),
    "input": ("completion",),
    "prompt_ids": ("completion_ids",),
    "prompt_input_ids": ("completion_input_ids",),
}
"""Each usual name of a prompt has the names of the completion that goes with it."""
CHOSEN_OF_REJECTED = {
    "rejected": ("chosen",),
    "rejected_response": ("chosen_response", *USUAL_CHAT_FIELDS, "response", "output"),
    "rejected_messages": ("chosen_messages", *USUAL_CHAT_FIELDS),
    "non_preferred_output": ("preferred_output",),
    "rejected_ids": ("chosen_ids",),
    "rejected_input_ids": ("chosen_input_ids",),
}
"""Each usual name of a rejected answer has the names of the chosen one that goes with it."""

SYSTEM_FIELDS = ("system", "system_prompt")
TOOL_FIELDS = ("tools", "functions")
METADATA_FIELDS = ("metadata", "meta")
"""Nemotron's tool-calling sets keep their `tools` in such a field, as a string of JSON."""
TEMPLATE_FIELDS = (*SYSTEM_FIELDS, *TOOL_FIELDS, "history", "chat_template_kwargs")
"""Only a chat template can place these fields."""
INPUT_FIELDS = ("input", "context")
LABEL_FIELDS = ("label", "kto_tag")
WEIGHT_FIELDS = ("loss_weight", "sample_weight", "weight")
REJECTED_CONTEXT_FIELDS = ("rejected_images", "rejected_videos", "rejected_audios", "rejected_tools")
ANSWER_FIELDS = ("completion", "response", "output", "answer", "chosen")
BESIDE_ANSWERS = (
    *(*TEMPLATE_FIELDS, *INPUT_FIELDS, *LABEL_FIELDS, *WEIGHT_FIELDS, *REJECTED_CONTEXT_FIELDS),
    *(*COMPLETIONS_OF_PROMPT, *ANSWER_FIELDS, *CHOSEN_OF_REJECTED, *LOSS_MASKS, *METADATA_FIELDS),
    *("input_ids", "objects"),
)
"""These fields are read or looked for beside a conversation or an answer."""
_USUAL_BESIDE = frozenset({*SYSTEM_FIELDS, *TOOL_FIELDS, *METADATA_FIELDS, "chat_template_kwargs"})


@dataclass(frozen=True, kw_only=True)
class AnswerFields:
    """AnswerFields names the fields of a post-training record.

    It has `messages`, `segments`, `completion`, or both `chosen` and `rejected`. Only the last two go with a `prompt`.
    """

    messages: str | None = None
    segments: str | None = None
    prompt: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    strings_are_turns: bool = False
    """This says whether a prompt and its answers go through the chat template even if they are strings."""
    possible_prompts: tuple[str, ...] = ()
    """These fields lie beside a pair that has no `prompt`. They are reported if its answers hold none either."""

    @cached_property
    def names(self) -> list[str]:
        """Returns all of the names, the answers first."""
        names = (self.segments, self.messages, self.completion, self.chosen, self.rejected, self.prompt)
        return [name for name in names if name]

    @cached_property
    def answers(self) -> list[str]:
        """Returns the field that ends each of a record's sequences."""
        return [name for name in self.names if name != self.prompt] or self.names

    @cached_property
    def is_one_conversation(self) -> bool:
        return self.names == [self.messages]

    @cached_property
    def unusual_names(self) -> frozenset[str]:
        """Returns the fields that may change what a lone conversation means, or that must be reported beside it."""
        return frozenset(BESIDE_ANSWERS) - {*_USUAL_BESIDE, last_part(self.messages or "")}

    @cached_property
    def name_parts(self) -> set[str]:
        """Returns the names in lower case, with `a.b` counted as both `a` and `b`."""
        return {last_part(part) for name in self.names for part in name.split(".")}


def holds_turns(value: object) -> bool:
    """Returns whether a value is a message, a list of them, or such a list as a string of JSON."""
    if isinstance(value, str):
        if not (value.startswith("[{") and value.endswith("}]")):
            return False
        messages = parse(value)
        return isinstance(messages, list) and is_message(messages[0])
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], Mapping)
    return isinstance(value, Mapping)


class AnswerReader:
    """An AnswerReader makes the Examples of one post-training record."""

    def __init__(self, fields: AnswerFields, record: Record, reader: ExampleReader) -> None:
        self._fields = fields
        self._record = record
        self._reader = reader
        self._unused = reader.unused
        self._beside = FieldsBeside(record, fields.answers[0], fields.prompt)
        self._extra_names = reader.extra_names

    def read(self) -> list[Example]:
        """Returns no Example if the record is empty, or if the data itself leaves it out."""
        fields = self._fields
        if fields.is_one_conversation and not self._beside.has_any(fields.unusual_names):
            return self._read_usual_conversation()
        answers = [present(self._record, name) for name in fields.answers]
        prompt = self._prompt()
        if all(answer is None for answer in answers):
            raise is_null(fields.answers[0])
        if all(map(is_empty, answers)):
            return []
        if any(answer is None for answer in answers):
            raise Bad("it has only one of a chosen and a rejected answer")

        is_good = None if fields.rejected else self._kto_label()
        if is_good is False and self._extra_names.isdisjoint(LABEL_FIELDS):
            return self._reader.left_out()
        self._note_unread_fields()

        if fields.segments:
            return self._reader.segments(self._record, answers[0])
        if fields.messages or fields.strings_are_turns or any(map(holds_turns, [prompt, *answers])):
            return self._read_conversations(prompt, answers, trains_last_only=is_good is not None)
        return self._read_joined(prompt, answers)

    def _read_usual_conversation(self) -> list[Example]:
        """Does what `read` does for a conversation with nothing beside it but tools and a system turn, as most are."""
        [name] = self._fields.answers
        messages = required(self._record, name)
        if is_empty(messages):
            return []
        turns = self._turns(name, messages, "assistant")
        if turns and not self._beside.has_any(_USUAL_BESIDE):
            return self._reader.chats(self._record, [turns])
        return self._chats([self._with_system(turns)])

    def _prompt(self) -> object:
        """Returns the prompt. Alpaca's `input` follows its `instruction` on a new line, as in LLaMA-Factory."""
        if not self._fields.prompt:
            return None
        prompt = present(self._record, self._fields.prompt)
        if last_part(self._fields.prompt) != "instruction" or not isinstance(prompt, str | None):
            return prompt
        inputs = [self._beside.get(name) for name in INPUT_FIELDS if not self._is_named(name)]
        return "\n".join(str(piece) for piece in [prompt, *inputs] if not is_empty(piece))

    def _is_named(self, name: str) -> bool:
        return name in map(last_part, self._fields.names)

    def _kto_label(self) -> bool | None:
        """Returns whether the answer is a good one, or None if the record does not say."""
        value = self._beside.first(*(name for name in LABEL_FIELDS if name not in self._fields.name_parts))
        number = as_number(value)
        if number is None:
            return None
        # A number beside a whole conversation is a class in ms-swift.
        if isinstance(value, bool | np.bool_ | str) or (number in (0, 1) and self._fields.completion):
            return bool(number)
        if self._extra_names.isdisjoint(LABEL_FIELDS):
            self._unused.add("`label`, which is a number (make it true or false with `map`, or `keep` it)")
        return None

    def _unread(self, names: Sequence[str]) -> list[str]:
        """Returns those of the fields that the record fills, and that the source does not use."""
        if not self._beside.has_any(names):
            return []
        return [
            name
            for name in names
            if name not in self._fields.name_parts
            and name not in self._extra_names
            and self._beside.get(name) is not None
        ]

    def _note_unread_fields(self) -> None:
        fields = self._fields
        unused = self._unused
        # To name the chosen answers is to ask for them alone.
        used_names = fields.name_parts | self._extra_names
        if not fields.rejected and not any(name.startswith(("chosen", "preferred")) for name in used_names):
            for name in self._unread(list(CHOSEN_OF_REJECTED)):
                unused.add(f"the rejected answer `{name}` (name `chosen` and `rejected`)")
        for name in self._unread(REJECTED_CONTEXT_FIELDS):
            unused.add(f"`{name}`, since both answers get the same")
        if fields.completion and last_part(fields.prompt or "") != "instruction":
            for name in self._unread(["input", "instruction"]):
                unused.add(f"`{name}` (add it to the prompt with `map`)")
        if not isinstance(self._reader.source.loss_weight, str):
            for name in self._unread(WEIGHT_FIELDS):
                if as_number(self._beside.get(name)) not in (None, 1):
                    unused.add(f"`{name}` (name it as `loss_weight`)")
        if self._beside.get("input_ids") is not None:
            for name in self._unread(LOSS_MASKS):
                unused.add(f"the mask `{name}` (name `input_ids` as `text`)")

    def _note_possible_prompts(self) -> None:
        for name in self._fields.possible_prompts:
            self._unused.add(f"`{name}`, though the pair has no prompt (if this is it, name it as `prompt`)")

    # A prompt and its answers that are joined as they are.

    def _read_joined(self, prompt: object, answers: Sequence[object]) -> list[Example]:
        values = answers if prompt is None else [prompt, *answers]
        are_strings = all(isinstance(value, str) for value in values)
        if not are_strings and any(kind_of_value(value) is not Kind.IDS for value in values):
            raise Bad(f"its prompt and answer {shown([prompt, *answers])} are not all strings, turns or ids")
        for name in self._unread(TEMPLATE_FIELDS):
            self._unused.add(f"`{name}`, which only a chat template can place (add `prompt_format: chat`)")
        if are_strings:
            return self._read_strings(prompt, [str(answer) for answer in answers])
        return self._read_ids(prompt, answers)

    def _read_strings(self, given_prompt: object, answers: list[str]) -> list[Example]:
        prompt = "" if given_prompt is None else str(given_prompt)
        if given_prompt is None and len(answers) == 2:
            # As in TRL, the prompt is what both answers start with, but for a last space.
            shared = shared_start(*(np.array(list(answer), str) for answer in answers))
            prompt = answers[0][:shared].removesuffix(" ")
            answers = [answer.removeprefix(prompt) for answer in answers]
        if not prompt:
            self._note_possible_prompts()
        return self._reader.completions(self._record, prompt, answers)

    def _read_ids(self, given_prompt: object, given_answers: Sequence[object]) -> list[Example]:
        prompt = self._reader.checked_ids([] if given_prompt is None else given_prompt)
        answers = [self._reader.checked_ids(answer) for answer in given_answers]
        if given_prompt is None and len(answers) == 2:
            prompt = answers[0][: shared_start(*answers)]
            answers = [answer[len(prompt) :] for answer in answers]
        if not len(prompt):
            self._note_possible_prompts()
        return self._reader.completions_of_ids(self._record, prompt, answers)

    # Records that go through the chat template.

    def _read_conversations(self, prompt: object, answers: Sequence[object], trains_last_only: bool) -> list[Example]:
        """Returns the Example of a conversation, or the two of a pair, which share their history."""
        fields = self._fields
        endings = [self._turns(name, value, "assistant") for name, value in zip(fields.answers, answers, strict=True)]
        opening = [] if is_empty(prompt) else self._turns(fields.prompt or "", prompt, "user")

        if fields.rejected:
            history, endings = self._split_pair(opening, *endings)
            if not _after_last_question([*history, *endings[0]]):
                self._note_possible_prompts()
        elif not fields.completion:
            self._note_missing_ends(endings[0])
            history, endings = _split_at(endings, _after_last_question(endings[0]) if trains_last_only else 0)
        elif self._goes_before(opening, endings[0]):
            history = opening
        else:
            history, endings = _split_at(endings, _after_last_question(endings[0]))

        # A string prompt is one question, to which `train_on` applies, as it does to Alpaca's history.
        is_one_question = isinstance(prompt, str) and len(history) <= 1
        history = [*self._earlier_turns(), *history]
        if fields.rejected or trains_last_only or not is_one_question:
            history = [turn.with_trained(False) for turn in history]
        return self._chats([self._with_system([*history, *ending]) for ending in endings])

    def _chats(self, conversations: list[list[Turn]]) -> list[Example]:
        """Returns the Examples of some conversations, with the record's tools and its variables for the template."""
        tools = tools_of(self._beside.first(*TOOL_FIELDS) or self._tools_in_metadata())
        if tools:
            for turn in itertools.chain(*conversations):
                for call in turn.extras.get("tool_calls", ()):
                    fit_arguments(call, tools)
        return self._reader.chats(self._record, conversations, tools, self._template_kwargs())

    def _tools_in_metadata(self) -> object:
        """Returns the schemas of tools within the record's metadata. A mere list of their names is left there."""
        for name in METADATA_FIELDS:
            metadata = self._beside.get(name)
            if isinstance(metadata, str) and any(f'"{key}"' in metadata for key in TOOL_FIELDS):
                metadata = parsed(metadata, f"its `{name}`")
            if not isinstance(metadata, Mapping):
                continue
            for tools in map(metadata.get, TOOL_FIELDS):
                first = tools[0] if isinstance(tools, list) and tools else tools
                if isinstance(first, Mapping) or (isinstance(first, str) and first.lstrip("[ \n").startswith("{")):
                    return tools
        return None

    def _turns(self, name: str, value: object, role: str) -> list[Turn]:
        """Returns the turns in a field. A plain string is one turn by `role`."""
        if type(value) is list:
            return turns_of(value, self._reader.media_kinds, self._unused)
        is_conversation = name == self._fields.messages or last_part(name) in USUAL_CHAT_FIELDS
        if isinstance(value, str) and not is_conversation and not holds_turns(value):
            value = [{"role": role, "content": value}]
        elif isinstance(value, Mapping):
            value = [value]
        elif not isinstance(value, str | list):
            raise Bad(f"its {name!r} is {shown(value)}, which is neither a string nor a list of messages")
        return turns_of(value, self._reader.media_kinds, self._unused)

    def _note_missing_ends(self, turns: list[Turn]) -> None:
        """Reports a field beside a conversation that may hold its missing question, or the answer to its last."""
        asked = _after_last_question(turns)
        names: list[str] = []
        if asked == 0:
            names += COMPLETIONS_OF_PROMPT.keys()
        if asked == len(turns):
            names += ANSWER_FIELDS
        for name in names:
            if name != last_part(self._fields.messages or "") and self._beside.get(name) is not None:
                self._unused.add(f"`{name}`, which the conversation lacks (name `prompt` and `completion`)")

    def _goes_before(self, opening: list[Turn], answer: list[Turn]) -> bool:
        """Returns whether the prompt goes before the answer. Often that is a whole conversation, which repeats it."""
        if not answer or answer[0].role == "assistant" or not opening:
            return True
        said = {(turn.role, turn.text.strip()) for turn in answer}
        if all((turn.role, turn.text.strip()) in said for turn in opening):
            return False
        if len(opening) == 1 and opening[0].role == "user" and any(turn.role == "user" for turn in answer):
            self._unused.add(f"`{self._fields.prompt}`, since the answer is a whole conversation with another question")
            return False
        return True

    def _split_pair(
        self, opening: list[Turn], chosen: list[Turn], rejected: list[Turn]
    ) -> tuple[list[Turn], list[list[Turn]]]:
        """Returns the history that both answers share, and the turns of each after it."""
        if opening and self._goes_before(opening, chosen):
            return opening, [chosen, rejected]
        asked = _after_last_question(chosen)
        if asked and not _after_last_question(rejected):  # ms-swift's stands for all after the last question
            return chosen[:asked], [chosen[asked:], rejected]
        max_shared = min(len(chosen), len(rejected)) - 1  # each answer keeps a turn of its own
        shared = 0
        while shared < max_shared and chosen[shared] == rejected[shared]:
            shared += 1
        return _split_at([chosen, rejected], shared)

    def _earlier_turns(self) -> list[Turn]:
        """Returns the turns in Alpaca's and ms-swift's `history`, a list of questions with their answers."""
        if not self._fields.prompt or self._is_named("history"):
            return []
        stored = self._beside.get("history")
        if stored is None:
            return []
        history = parsed(stored, "its `history`")
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [{"user": question, "assistant": answer} for question, answer in history]
        return turns_of(history, self._reader.media_kinds, self._unused)

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        """Returns the turns after the record's `system` field, unless they start with a system turn already."""
        if not turns:
            raise Bad("it has no turns")
        system = self._beside.first(*SYSTEM_FIELDS)
        if system is None:
            return turns
        if not isinstance(system, str | list):
            self._unused.add("`system`, which is not text")
            return turns
        [system_turn] = turns_of([{"role": "system", "content": system}], (), self._unused)
        if turns[0].role == "system":
            if system_turn.text.strip() not in turns[0].text:
                self._unused.add("`system`, since the conversation starts with another system turn")
            return turns
        if self._fields.rejected:
            system_turn = system_turn.with_trained(False)
        return [system_turn, *turns]

    def _template_kwargs(self) -> dict[str, object] | None:
        given = parsed(self._beside.get("chat_template_kwargs"), "its `chat_template_kwargs`")
        if given is None:
            return None
        if not isinstance(given, Mapping):
            raise Bad(f"its `chat_template_kwargs` is {shown(given)}, which is not a mapping")
        # A table gives each record the keys of all, with nulls for those that it lacks.
        return {key: value for key, value in given.items() if value is not None}


def _after_last_question(turns: Sequence[Turn]) -> int:
    """Returns the number of turns up to and including the user's last, or 0 if the user has none."""
    return max((number + 1 for number, turn in enumerate(turns) if turn.role == "user"), default=0)


def _split_at(conversations: list[list[Turn]], shared: int) -> tuple[list[Turn], list[list[Turn]]]:
    """Returns the first `shared` turns, and the rest of each conversation."""
    return conversations[0][:shared], [turns[shared:] for turns in conversations]
