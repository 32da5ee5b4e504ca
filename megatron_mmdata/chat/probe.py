"""What a chat template writes before and after the assistant's words, learned by rendering a few tiny chats."""

import re
from typing import NamedTuple

from ..tokenize.offsets import any_of
from .messages import Turn
from .template import ANSWER, FOLLOW_UP, QUESTION, REASONED, RESULT, SYSTEM, TOOL_RESULT, Template, calling

TAG = r"<[^<>\s]+>"


class Prompt(NamedTuple):
    """What follows the words of a turn when the assistant is to answer it."""

    header: str
    """The part that every answer has."""
    prefill: list[str]
    """The pieces that only some have, such as <think>."""
    endings: list[str]
    """The header and ever shorter ends of it, for where its start depends on the turn before."""


class Framing:
    def __init__(self, template: Template, special: str) -> None:
        """`special` is a pattern for the tokenizer's special tokens."""
        self._probe = template.probe
        self._token = re.compile(f"{special}|{TAG}")
        self._pieces = re.compile(rf"{special}|{TAG}|\[[^\[\]\s]+\]|\w+|.", re.DOTALL).findall
        self._learn_prompts()
        self.missing_stops = {False: "", True: ""}
        """What the template leaves off a last turn, by whether that ends in a tool call."""
        self.before_result = ""
        """What tells that a tool call is over, in a template that has no stop token."""
        after_text = self._learn_text_stops()
        self._stops = {False: any_of(after_text), True: any_of({*after_text, *self._learn_call_stops(after_text)})}

    def answer_start(self, text: str, role: str, start: int, limit: int) -> tuple[int, int] | None:
        """Where the prompt begins and ends that follows `start`, the end of the words of `role`."""
        prompt = self._prompts.get(role) or self._prompts["user"]
        if text.startswith(prompt.header, start, limit):
            begin, end = start, start + len(prompt.header)
        else:
            for ending in prompt.endings:
                if (begin := text.find(ending, start, limit)) >= 0:
                    end = begin + len(ending)
                    break
            else:
                return None
        for piece in prompt.prefill:
            if not text.startswith(piece, end, limit):
                break
            end += len(piece)
        return begin, end

    def stop(self, text: str, start: int, limit: int, calls: bool) -> int | None:
        """The end of the first stop token."""
        found = self._stops[calls].search(text, start, limit)
        return found.end() if found else None

    def _learn_prompts(self) -> None:
        asked, prompted = self._probe(QUESTION), self._probe(QUESTION, prompt=True)
        unprompted = _between(self._probe(QUESTION, ANSWER), "Qu3stion", "An5wer").removeprefix(
            _between(asked, "Qu3stion")
        )
        # A template that ignores `add_generation_prompt` is prompted with whatever it puts before an answer.
        ignores = asked == prompted and bool(unprompted.strip())
        histories = {
            "user": ("Qu3stion", [QUESTION]),
            "tool": (RESULT, [QUESTION, calling("fun1"), TOOL_RESULT]),
            "system": ("Sy5tem", [QUESTION, ANSWER, SYSTEM]),
        }
        self._prompts: dict[str, Prompt] = {}
        for role, (word, turns) in histories.items():
            answers = [ANSWER], [ANSWER, FOLLOW_UP, ANSWER], [REASONED], [calling("fun2")]
            texts = [_between(text, word) for more in answers if word in (text := self._probe(*turns, *more))]
            whole = self._probe(*turns, prompt=True)
            if role == "user" or (word in whole and texts and "An5wer" in texts[0]):
                whole = texts[0].partition("An5wer")[0] if ignores and texts else _between(whole, word)
                header = self._shared([whole, *texts])
                endings = ["".join(header[first:]) for first in range(len(header))]
                self._prompts[role] = Prompt(
                    "".join(header), self._pieces(whole)[len(header) :], [e for e in endings if re.search(r"\w", e)]
                )

    def _learn_text_stops(self) -> set[str]:
        last = _between(self._probe(QUESTION, ANSWER), "An5wer")
        earlier = _between(self._probe(QUESTION, ANSWER, FOLLOW_UP, Turn("assistant", ["."])), "An5wer", "F0llowup")
        self._tail = ""
        """What ends the whole text, after the last stop token."""
        if not last.strip():  # the next role's token ends a turn, if anything does
            before_system = _between(self._probe(QUESTION, ANSWER, SYSTEM), "An5wer", "Sy5tem")
            self.missing_stops[False] = self._leading_token(earlier).removeprefix(last)
            return {self._leading_token(earlier).strip(), self._leading_token(before_system).strip()}
        shared = "".join(self._shared([last, earlier])).rstrip()
        header = self._prompts["user"].header
        if not shared or (shared != last.rstrip() and header.strip() and header in last):  # or it always prompts
            shared = ""
        ending = shared or self._leading_token(last) or last.rstrip()
        self._tail = last.removeprefix(ending)
        return {ending.strip(), (shared or self._leading_token(earlier)).strip()}

    def _learn_call_stops(self, after_text: set[str]) -> set[str]:
        stops = set()
        for names in (["fun1"], ["fun1", "fun2"]):
            turns, name = [QUESTION, calling(*names)], names[-1]
            last = _between(_between(self._probe(*turns), "Qu3stion"), name).removesuffix(self._tail).rstrip()
            earlier = _between(_between(self._probe(*turns, TOOL_RESULT), "Qu3stion"), name, RESULT)
            following = earlier[len("".join(self._shared([last, earlier]))) :]
            if not last or any(stop and last.endswith(stop) for stop in after_text):
                continue
            if self.missing_stops[False]:
                self.missing_stops[True] = self._leading_token(following) or self.missing_stops[False]
                stops.add(self.missing_stops[True].strip())
            elif any(after_text) and (tokens := self._token.findall(last)):
                stops.add(tokens[-1])
            else:
                self.before_result = following
        return stops

    def _leading_token(self, text: str) -> str:
        """With the white space before it."""
        found = self._token.match(text, len(text) - len(text.lstrip()))
        return text[: found.end()] if found else ""

    def _shared(self, texts: list[str]) -> list[str]:
        """The pieces that all start with. <think> and <tool_call> share none."""
        shared = []
        for pieces in zip(*map(self._pieces, texts), strict=False):
            if len(set(pieces)) > 1:
                break
            shared.append(pieces[0])
        return shared


def _between(text: str, word: str, next_word: str | None = None) -> str:
    after = text.partition(word)[2]
    return after.partition(next_word)[0] if next_word else after
