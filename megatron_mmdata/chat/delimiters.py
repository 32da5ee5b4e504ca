"""Learns from probes what a chat template writes before and after the assistant's words."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..formats.records import Bad
from ..tokenize.base import Span, any_of
from .messages import Turn
from .probe import (
    ANSWER,
    ANSWER_TURN,
    FOLLOW_UP,
    FOLLOW_UP_TURN,
    OTHER_TOOL,
    QUESTION,
    QUESTION_TURN,
    REASONING,
    REASONING_TURN,
    RESULT,
    RESULT_TURN,
    SYSTEM,
    SYSTEM_TURN,
    TOOL,
    ProbedTemplate,
    call_turn,
)

MAX_STOP_CHARACTERS = 64
MAX_STOP_WORDS = 8
_TAG = r"<[^<>\s]+>"


class Prompt(NamedTuple):
    """A Prompt is what a template writes after the words of a turn when the assistant is to answer it."""

    header: str
    """Every answer has this part."""
    prefill: list[str]
    """Only some answers have these pieces, such as <think>."""
    header_suffixes: list[str]
    """These are the header and ever shorter ends of it, for where its start depends on the turn before."""


class TurnDelimiters:
    """TurnDelimiters finds the prompt before an answer and the stop token after it, in the text of one template."""

    def __init__(self, template: ProbedTemplate, special: str, is_token: Callable[[str], bool], eos: str) -> None:
        """`special` is a regular expression for the tokenizer's special tokens. `is_token` knows all tokens."""
        self.eos = eos
        """This token goes after each answer that the template does not end with a stop token."""
        self._probe = template.probe
        self._is_token = is_token
        self._token = re.compile(f"{special}|{_TAG}")
        self._split_into_pieces = re.compile(rf"{special}|{_TAG}|\[[^\[\]\s]+\]|\w+|.", re.DOTALL).findall

        self.missing_text_stop = ""
        """The template leaves this off a last turn, because for it the next role's token ends a turn."""
        self.missing_call_stop = ""
        """This is the same for a last turn that ends in a tool call."""
        self.before_result = ""
        """This text shows that a tool call is over, in a template that has no stop token."""
        self._tail = ""
        """This ends the whole text, after the last stop token."""

        self._prompts = self._learn_prompts()
        text_stops = self._learn_text_stops()
        self.has_stop = any(self._token.search(stop) for stop in text_stops)
        """This is False if only white space or words end an answer, at which nothing stops generating."""
        call_stops = self._learn_call_stops(text_stops)
        self.stops = text_stops | call_stops
        self._stop_after_text = any_of(text_stops)
        self._stop_after_call = any_of(self.stops)
        stop_tokens = [stop for stop in self.stops if re.search(special, stop)]
        self._stop_token = re.compile(rf"\s*(?:{any_of(stop_tokens).pattern})")

    def prompt_after(self, role: str) -> Prompt:
        return self._prompts.get(role) or self._prompts["user"]

    def find_prompt(self, text: str, previous_role: str, start: int, limit: int) -> Span | None:
        """Returns the span of the prompt between `start`, where the previous turn's words end, and `limit`."""
        prompt = self.prompt_after(previous_role)
        header = _find_header(prompt, text, start, limit)
        if header is None:
            return None
        header_start, end = header
        for piece in prompt.prefill:
            if not text.startswith(piece, end, limit):
                break
            end += len(piece)
        return header_start, end

    def find_stop_end(self, text: str, start: int, limit: int, after_call: bool) -> int | None:
        """Returns the end of the first stop token between `start` and `limit`."""
        stop = self._stop_after_call if after_call else self._stop_after_text
        match = stop.search(text, start, limit)
        return match.end() if match else None

    def end_with_stop(self, text: str, start: int, end: int) -> int:
        """Returns the end of a generation block, moved past the stop token that follows it unless it has its own.

        A model that is not trained on that token never learns to stop.
        """
        following = self._stop_token.match(text, end)
        if following is None or self._stop_token.search(text, max(start, end - MAX_STOP_CHARACTERS), end):
            return end
        return following.end()

    def _learn_prompts(self) -> dict[str, Prompt]:
        """Returns the prompt that follows each role, for those roles that the template lets the assistant answer."""
        asked = self._probe(QUESTION_TURN)
        answered = self._probe(QUESTION_TURN, ANSWER_TURN)
        before_answer = _between(answered, QUESTION, ANSWER).removeprefix(_after(asked, QUESTION))
        # For a template that ignores `add_generation_prompt`, the prompt is whatever it puts before an answer.
        ignores_flag = asked == self._probe(QUESTION_TURN, prompt=True) and bool(before_answer.strip())

        histories = (
            ("user", QUESTION, [QUESTION_TURN]),
            ("tool", RESULT, [QUESTION_TURN, call_turn(TOOL), RESULT_TURN]),
            ("system", SYSTEM, [QUESTION_TURN, ANSWER_TURN, SYSTEM_TURN]),
        )
        prompts = {}
        for role, last_word, history in histories:
            continuations = self._continuations(history, last_word)
            prompted = self._probe(*history, prompt=True)
            is_answered = last_word in prompted and bool(continuations) and ANSWER in continuations[0]
            if role != "user" and not is_answered:
                continue
            if ignores_flag and continuations:
                prompt_text = continuations[0].partition(ANSWER)[0]
            else:
                prompt_text = _after(prompted, last_word)
                continuations = self._closed_alike(continuations, prompt_text, _after(self._probe(*history), last_word))
            prompts[role] = self._split_prompt(prompt_text, continuations)
        return prompts

    def _closed_alike(self, continuations: list[str], prompted: str, unprompted: str) -> list[str]:
        """Returns the continuations, with the turn before the answer closed as it is in the prompt.

        Some templates close a turn differently if it is the last, such as Hermes' with one newline less after a tool's
        result. The texts would then part before the assistant's header, which would be taken for the answer's.
        """
        opening = prompted[len("".join(self._shared_pieces([prompted, unprompted]))) :].lstrip()
        if not opening:
            return continuations
        closing = prompted.removesuffix(opening)
        first_piece = self._split_into_pieces(opening)[0]
        result = []
        for text in continuations:
            start = re.split(f"{ANSWER}|{REASONING}|{OTHER_TOOL}", text)[0].find(first_piece)
            is_alike = start < 0 or text.startswith(closing + first_piece) or first_piece in closing
            result.append(text if is_alike else closing + text[start:])
        return result

    def _continuations(self, history: list[Turn], last_word: str) -> list[str]:
        """Returns the text that follows the history's last word, for each of several kinds of answer."""
        answers = (
            [ANSWER_TURN],
            [ANSWER_TURN, FOLLOW_UP_TURN, ANSWER_TURN],
            [REASONING_TURN],
            [call_turn(OTHER_TOOL)],
        )
        texts = [self._probe(*history, *answer) for answer in answers]
        return [_after(text, last_word) for text in texts if last_word in text]

    def _split_prompt(self, prompt_text: str, continuations: list[str]) -> Prompt:
        """Returns the prompt, split into the header that all continuations start with and the rest."""
        header = self._shared_pieces([prompt_text, *continuations])
        suffixes = ["".join(header[first:]) for first in range(len(header))]
        return Prompt(
            header="".join(header),
            prefill=self._split_into_pieces(prompt_text)[len(header) :],
            header_suffixes=[suffix for suffix in suffixes if re.search(r"\w", suffix)],
        )

    def _learn_text_stops(self) -> set[str]:
        """Returns the strings that end an answer in words. It also sets `missing_text_stop` and `_tail`."""
        after_last = _after(self._probe(QUESTION_TURN, ANSWER_TURN), ANSWER)
        two_rounds = self._probe(QUESTION_TURN, ANSWER_TURN, FOLLOW_UP_TURN, Turn("assistant", ["."]))
        after_earlier = _between(two_rounds, ANSWER, FOLLOW_UP)

        if not after_last.strip():  # The next role's token ends a turn, if anything does.
            before_system = _between(self._probe(QUESTION_TURN, ANSWER_TURN, SYSTEM_TURN), ANSWER, SYSTEM)
            if not self._is_token(self._leading_token(after_earlier).strip()):
                return set()
            self.missing_text_stop = self._leading_token(after_earlier).removeprefix(after_last)
            return {self._leading_token(after_earlier).strip(), self._leading_token(before_system).strip()}

        shared = "".join(self._shared_pieces([after_last, after_earlier])).rstrip()
        header = self._prompts["user"].header
        always_prompts = shared != after_last.rstrip() and bool(header.strip()) and header in after_last
        if shared and not always_prompts:
            last_stop = shared
            earlier_stop = shared
        else:
            last_stop = self._leading_token(after_last) or after_last.rstrip()
            earlier_stop = self._leading_token(after_earlier)
        if len(re.findall(r"\w+", self._token.sub("", last_stop))) > MAX_STOP_WORDS:
            raise Bad("the chat template writes instructions after an answer, so it is not one for conversations")
        self._tail = after_last.removeprefix(last_stop)
        return {last_stop.strip(), earlier_stop.strip()}

    def _learn_call_stops(self, text_stops: set[str]) -> set[str]:
        """Returns the other strings that end a tool call. It also sets `missing_call_stop` and `before_result`."""
        stops = set()
        for names in ([TOOL], [TOOL, OTHER_TOOL]):
            turns = [QUESTION_TURN, call_turn(*names)]
            # The list of tools, which comes before the question, has the name too.
            as_last = _after(self._probe(*turns), QUESTION)
            with_result = _after(self._probe(*turns, RESULT_TURN), QUESTION)
            after_last = _after(as_last, names[-1]).removesuffix(self._tail).rstrip()
            after_earlier = _between(with_result, names[-1], RESULT)
            if not after_last or any(stop and after_last.endswith(stop) for stop in text_stops):
                continue

            shared = "".join(self._shared_pieces([after_last, after_earlier]))
            before_result = after_earlier[len(shared) :]
            tokens = self._token.findall(after_last)
            # Apertus goes on in the same turn, so only the call's own last token says that it is over.
            closes_itself = shared == after_last and before_result.strip() and after_last.endswith(tuple(tokens))
            if self.missing_text_stop and (self._leading_token(before_result) or not closes_itself):
                self.missing_call_stop = self._leading_token(before_result) or self.missing_text_stop
                stops.add(self.missing_call_stop.strip())
            elif any(text_stops) and tokens:
                stops.add(tokens[-1])
            else:
                self.before_result = before_result
        return stops

    def _leading_token(self, text: str) -> str:
        """Returns the special token or the tag that the text starts with, including the white space before it."""
        match = self._token.match(text, len(text) - len(text.lstrip()))
        return text[: match.end()] if match else ""

    def _shared_pieces(self, texts: list[str]) -> list[str]:
        """Returns the pieces that all the texts start with. A tag is one piece, so <think> and <tool> share none."""
        shared = []
        for pieces in zip(*map(self._split_into_pieces, texts), strict=False):
            if len(set(pieces)) > 1:
                break
            shared.append(pieces[0])
        return shared


def _find_header(prompt: Prompt, text: str, start: int, limit: int) -> Span | None:
    """Returns the span of the prompt's header at `start`, or else that of the longest end of it before `limit`."""
    if text.startswith(prompt.header, start, limit):
        return start, start + len(prompt.header)
    for suffix in prompt.header_suffixes:
        position = text.find(suffix, start, limit)
        if position >= 0:
            return position, position + len(suffix)
    # A header of only punctuation could be anywhere, so it counts only after the words' own trailing white space.
    position = limit - len(text[start:limit].lstrip())
    if text.startswith(prompt.header, position, limit):
        return position, position + len(prompt.header)
    return None


def _after(text: str, word: str) -> str:
    """Returns the text after the word, which is empty if the word is not there."""
    return text.partition(word)[2]


def _between(text: str, word: str, next_word: str) -> str:
    return _after(text, word).partition(next_word)[0]
