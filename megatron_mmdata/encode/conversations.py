"""Reads a record as a conversation, or as the two of a preference pair."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..chat.messages import Tool, Turn, fit_arguments, is_message, tools_of, turns_of
from ..errors import shown
from ..formats.json import parse
from ..formats.records import Bad
from .kinds import USUAL_CHAT_FIELDS
from .masks import LOSS_MASKS
from .shapes import PAIRS, PROMPTS, Shape
from .values import Siblings, is_empty, last_part, parsed

SYSTEMS, TOOLS, INPUTS = ("system", "system_prompt"), ("tools", "functions"), ("input", "context")
FOR_TEMPLATES = (*SYSTEMS, *TOOLS, "history", "chat_template_kwargs")
"""The fields that only a chat template can place."""
LABELS = ("label", "kto_tag")
WEIGHTS = ("loss_weight", "sample_weight", "weight")
OF_REJECTED = ("rejected_images", "rejected_videos", "rejected_audios", "rejected_tools")
ANSWERS = ("completion", "response", "output", "answer", "chosen")
BESIDE_CONVERSATIONS = (
    *(*FOR_TEMPLATES, *INPUTS, *LABELS, *WEIGHTS, *OF_REJECTED),
    *(*PROMPTS, *ANSWERS, *PAIRS, *LOSS_MASKS, "input_ids"),
)
"""Every field that is read or looked for beside a conversation or an answer."""


class Conversations(NamedTuple):
    each: list[list[Turn]]
    tools: list[Tool] | None
    template_kwargs: dict[str, Any] | None


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        value = parse(value) if value.startswith("[{") and value.endswith("}]") else None
        return isinstance(value, list) and is_message(value[0])
    return isinstance(value, Mapping) or (isinstance(value, list) and bool(value) and isinstance(value[0], Mapping))


def prompt_text(shape: Shape, prompt: Any, siblings: Siblings) -> Any:
    """Alpaca's `input` follows its `instruction` on a new line, as in LLaMA-Factory and ms-swift."""
    if not shape.prompt or last_part(shape.prompt) != "instruction" or not isinstance(prompt, str | None):
        return prompt
    taken = list(map(last_part, shape.names))
    pieces = [prompt, *(siblings.get(name) for name in INPUTS if name not in taken)]
    return "\n".join(str(piece) for piece in pieces if not is_empty(piece))


class ConversationReader:
    """Of one record. `kinds` are the media whose marks count, and phrases for what is not used go to `unused`."""

    def __init__(self, shape: Shape, siblings: Siblings, kinds: Collection[str], unused: set[str]) -> None:
        self._shape, self._siblings, self._kinds, self._unused = shape, siblings, kinds, unused

    def read(self, prompt: Any, answers: Sequence[Any], last_only: bool) -> Conversations:
        """`answers` are the values of the shape's. With `last_only`, all before the last answer is history."""
        shape = self._shape
        given = [self._turns(name, value, "assistant") for name, value in zip(shape.answers, answers, strict=True)]
        opening = [] if is_empty(prompt) else self._turns(shape.prompt or "", prompt, "user")
        if shape.rejected:
            history, given = self._pair(opening, *given)
            if not _after_last_question([*history, *given[0]]):
                self._unused.update(shape.possible_prompts)
        elif shape.completion:
            history = opening if self._needs(opening, given[0]) else []
            if opening and not history:
                history, given = _parted(given, _after_last_question(given[0]))
        else:
            self._note_missing_ends(given[0])
            history, given = _parted(given, _after_last_question(given[0]) if last_only else 0)
        earlier = self._earlier_turns()
        # A string prompt is one question, to which `train_on` applies, as it does to Alpaca's history.
        if shape.rejected or last_only or not isinstance(prompt, str) or len(history) > 1:
            earlier, history = _untrained(earlier), _untrained(history)
        each = [self._with_system([*earlier, *history, *turns]) for turns in given]
        tools = tools_of(self._siblings.first(*TOOLS))
        for turn in itertools.chain(*each) if tools else ():
            for call in turn.extras.get("tool_calls", ()):
                fit_arguments(call, tools or [])
        return Conversations(each, tools, self._template_kwargs())

    def _turns(self, name: str, value: Any, role: str) -> list[Turn]:
        is_json = name == self._shape.messages or last_part(name) in USUAL_CHAT_FIELDS
        if isinstance(value, str) and not is_json and not holds_turns(value):
            value = {"role": role, "content": value}
        elif not isinstance(value, str | list | Mapping):
            raise Bad(f"its {name!r} is {shown(value)}, which is neither a string nor a list of messages")
        return turns_of([value] if isinstance(value, Mapping) else value, self._kinds, self._unused)

    def _note_missing_ends(self, turns: list[Turn]) -> None:
        """A conversation with no question, or with no answer to its last, may have that in a field beside it."""
        asked = _after_last_question(turns)
        names = [*(() if asked else PROMPTS), *(ANSWERS if asked == len(turns) else ())]
        for name in names:
            if name != last_part(self._shape.messages or "") and self._siblings.get(name) is not None:
                self._unused.add(f"`{name}`, which the conversation lacks (name `prompt` and `completion`)")

    def _needs(self, opening: list[Turn], answer: list[Turn]) -> bool:
        """Whether the prompt goes before the answer. Often that is a whole conversation, which repeats it."""
        if not answer or answer[0].role == "assistant" or not opening:
            return True
        said = {(turn.role, turn.text.strip()) for turn in answer}
        if all((turn.role, turn.text.strip()) in said for turn in opening):
            return False
        if len(opening) == 1 and opening[0].role == "user" and any(turn.role == "user" for turn in answer):
            self._unused.add(f"`{self._shape.prompt}`, since the answer is a whole conversation with another question")
            return False
        return True

    def _pair(
        self, opening: list[Turn], chosen: list[Turn], rejected: list[Turn]
    ) -> tuple[list[Turn], list[list[Turn]]]:
        if opening and self._needs(opening, chosen):
            return opening, [chosen, rejected]
        asked = _after_last_question(chosen)
        if asked and not _after_last_question(rejected):  # ms-swift's stands for all after the last question
            return chosen[:asked], [chosen[asked:], rejected]
        shared = sum(
            1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(chosen, rejected, strict=False))
        )
        return _parted([chosen, rejected], max(0, min(shared, len(chosen) - 1, len(rejected) - 1)))

    def _earlier_turns(self) -> list[Turn]:
        """Alpaca's and ms-swift's `history`, a list of questions with their answers."""
        if not self._shape.prompt or (history := self._siblings.get("history")) is None:
            return []
        if "history" in map(last_part, self._shape.names):
            return []
        history = parsed(history, "its `history`")
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = [{"user": question, "assistant": answer} for question, answer in history]
        return turns_of(history, self._kinds, self._unused)

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        if not turns:
            raise Bad("it has no turns")
        if (system := self._siblings.first(*SYSTEMS)) is None:
            return turns
        if not isinstance(system, str | list):
            self._unused.add("`system`, which is not text")
            return turns
        [turn] = turns_of([{"role": "system", "content": system}], (), self._unused)
        if turns[0].role != "system":
            return [replace(turn, trained=False) if self._shape.rejected else turn, *turns]
        if turn.text.strip() not in turns[0].text:
            self._unused.add("`system`, since the conversation starts with another system turn")
        return turns

    def _template_kwargs(self) -> dict[str, Any] | None:
        given = parsed(self._siblings.get("chat_template_kwargs"), "its `chat_template_kwargs`")
        if given is not None and not isinstance(given, Mapping):
            raise Bad(f"its `chat_template_kwargs` is {shown(given)}, which is not a mapping")
        # A table gives each record the keys of all.
        return {key: value for key, value in (given or {}).items() if value is not None} or None


def _after_last_question(turns: Sequence[Turn]) -> int:
    return max((number + 1 for number, turn in enumerate(turns) if turn.role == "user"), default=0)


def _parted(conversations: list[list[Turn]], shared: int) -> tuple[list[Turn], list[list[Turn]]]:
    return conversations[0][:shared], [turns[shared:] for turns in conversations]


def _untrained(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, trained=False) for turn in turns]
