"""How a shard's fields make a sample: a text, a conversation, a prompt with its completion, or a preference pair."""

import re
from dataclasses import dataclass

from ..recipe.sections import Source
from .kinds import USUAL_CHAT_FIELDS, Kinds
from .masks import BESIDE_IDS, LOSS_MASKS
from .values import last_part

PROMPTS = {
    "prompt": ("completion", "response", "output"),
    "instruction": ("output", "response", "completion"),
    "query": ("response", "completion"),
    "question": ("completion",),
    "input": ("completion",),
    "prompt_ids": ("completion_ids",),
    "prompt_input_ids": ("completion_input_ids",),
}
"""The usual names of a prompt, each with those of the completion that goes with it."""
PAIRS = {
    "rejected": ("chosen",),
    "rejected_response": ("chosen_response", *USUAL_CHAT_FIELDS, "response", "output"),
    "rejected_messages": ("chosen_messages", *USUAL_CHAT_FIELDS),
    "non_preferred_output": ("preferred_output",),
    "rejected_ids": ("chosen_ids",),
    "rejected_input_ids": ("chosen_input_ids",),
}
"""The same for a rejected answer and the chosen one."""
TURN_FIELDS = (*USUAL_CHAT_FIELDS, "prompt", "completion", "chosen", "chosen_messages", "preferred_output", *PAIRS)
UNNAMED = Source(path=("any",))
LIKE_A_MASK = re.compile(r"(?!special_tokens)(\w*_)?(masks?|loss_weights|loss_scale)")
LIKE_A_PROMPTS_END = re.compile(r"(prompt|context|prefix)_len(gth)?s?|(answer|response|completion)_start(_idx|_index)?")


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The names of fields. It has `text`, `segments`, `messages`, `completion`, or `chosen` and `rejected`."""

    text: str | None = None
    segments: str | None = None
    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    is_chat: bool = False
    """Whether a prompt and its answers go through the chat template even if they are strings."""
    is_page: bool = False
    """Whether `text` is a list of texts, with pictures to go among them."""
    unused: tuple[str, ...] = ()
    """Phrases for the fields beside a text that change its meaning. They are never read."""
    possible_prompts: tuple[str, ...] = ()
    """The same for those beside a pair that has no `prompt`. They count if its answers hold none either."""

    @property
    def names(self) -> list[str]:
        names = (self.text, self.segments, self.messages, self.completion, self.chosen, self.rejected, self.prompt)
        return [name for name in names if name]

    @property
    def is_plain(self) -> bool:
        """Whether it has one text or, like a latent with its label, none."""
        return bool(self.text) or not self.names

    @property
    def answers(self) -> list[str]:
        """The field that ends each of a record's sequences."""
        return [name for name in self.names if name != self.prompt] or self.names


def chat_fields(kinds: Kinds) -> list[str]:
    usual = [name for name in kinds if last_part(name) in USUAL_CHAT_FIELDS and kinds[name] in ("chat", "text")]
    return usual or [name for name, kind in kinds.items() if kind == "chat"]


def usual_shape(source: Source, kinds: Kinds) -> Shape | None:
    """The source's keys, with the usual names for those that it leaves out. None if they make no whole sample."""
    named = [
        name for name in (source.completion, source.chosen, source.rejected, source.prompt, source.messages) if name
    ]
    parents = [_parent(named[0], kinds)] if named else dict.fromkeys(_parent(name, kinds) for name in kinds)
    # OpenAI's `input.messages` is only the prompt of the pair that lies beside `input`.
    for parent in sorted(parents, key=lambda parent: parent == "input"):
        if kinds.get(parent) != "turn" and (shape := _shape_among(source, _fields_of(parent, kinds), kinds)):
            return shape
    return None


def text_shape(text: str, kinds: Kinds, mask: str | None, named: bool) -> Shape:
    """A text that was `named` is what the user wants, unless it is a bare answer or has lost its mask."""
    beside = _fields_of(_parent(text, kinds), kinds, any_kind=True)
    unused = []
    if not mask and kinds.get(text) == "ids":
        masks = other_masks_beside(text, kinds)
        unused += [f"`{name}`, which looks like a mask (name it as `mask`)" for name in masks]
        ends = [] if masks_beside(text, kinds) else filter(LIKE_A_PROMPTS_END.fullmatch, beside)
        unused += [f"`{beside[key]}`, which looks like a prompt's end (make a mask of it with `map`)" for key in ends]
    elif not mask and "input_ids" in beside:
        masks = masks_beside(beside["input_ids"], kinds)
        unused += [f"the mask `{name}` (name `{beside['input_ids']}` as `text`)" for name in masks]
    other = _shape_among(UNNAMED, _fields_of(_parent(text, kinds), kinds), kinds)
    if other and not other.segments and not masks_beside(text, kinds):
        is_answer = other.prompt and text in other.answers
        if is_answer or not named:
            keys = "`chosen` and `rejected`" if other.rejected else "`prompt` and `completion`"
            listed = " and ".join(f"`{name}`" for name in other.names if name != text)
            unused.append(f"{listed} beside the text `{text}` (name {'`messages`' if other.messages else keys})")
    return Shape(text=text, unused=tuple(unused))


def masks_beside(ids: str, kinds: Kinds) -> list[str]:
    beside = _fields_of(_parent(ids, kinds), kinds, any_kind=True)
    return [name for key, name in beside.items() if key in LOSS_MASKS and (key != "labels" or kinds[name] == "ids")]


def other_masks_beside(ids: str, kinds: Kinds) -> list[str]:
    """The fields that are called like a mask, but by no usual name."""
    beside = _fields_of(_parent(ids, kinds), kinds, any_kind=True)
    return [name for key, name in beside.items() if LIKE_A_MASK.fullmatch(key) and key not in BESIDE_IDS]


def _parent(name: str, kinds: Kinds) -> str:
    parent = name.rpartition(".")[0]
    return parent if parent in kinds else ""


def _fields_of(parent: str, kinds: Kinds, any_kind: bool = False) -> dict[str, str]:
    """By their own names in lower case. A tar's `prompt.txt` is a caption, but its `prompt.json` is `prompt`."""
    names = [name for name, kind in kinds.items() if (kind or any_kind) and _parent(name, kinds) == parent]
    return {name.removeprefix(f"{parent}.").strip().lower().removesuffix(".json"): name for name in names}


def _shape_among(source: Source, present: dict[str, str], kinds: Kinds) -> Shape | None:
    def find(*usual: str) -> str | None:
        return next((present[key] for key in usual if key in present), None)

    chats = [name for name in chat_fields(kinds) if name in present.values() and last_part(name) in USUAL_CHAT_FIELDS]
    messages = source.messages or (chats[0] if len(chats) == 1 else None)
    chosen, rejected = (None, None) if source.completion else _pair(source, present, kinds)
    prompt, completion = source.prompt or source.messages, source.completion
    within_input = "input.messages" if "input.messages" in kinds else None
    if chosen and rejected:
        if chosen in (messages, *chats):
            prompt = source.prompt
        elif kinds.get(chosen) == "chat":
            prompt = prompt or find(*PROMPTS) or messages or within_input
        else:
            prompt = prompt or messages or find(*PROMPTS)
    elif source.chosen or source.rejected:
        return None
    elif completion:
        prompt = prompt or find(*PROMPTS) or messages or within_input
    elif source.prompt:
        completion = find(*PROMPTS.get(last_part(source.prompt), PROMPTS["prompt"]))
    elif messages or chats:
        return Shape(messages=messages) if messages else None
    else:
        found = ((find(key), find(*answers)) for key, answers in PROMPTS.items())
        prompt, completion = next((both for both in found if all(both)), (None, None))
    if not rejected and not (prompt and completion):
        segments = find("segments")
        return Shape(segments=segments) if segments and kinds[segments] == "segments" and not source.prompt else None
    has_turns = any(
        kinds.get(name) in ("chat", "turn") or name == messages for name in (prompt, completion, chosen) if name
    )
    is_chat = has_turns or _strings_are_turns(source, prompt, kinds)
    others = [] if prompt else [name for name in present.values() if name not in (chosen, rejected, *source.keep)]
    phrases = tuple(f"`{name}`, though the pair has no prompt (if this is it, name it as `prompt`)" for name in others)
    return Shape(
        prompt=prompt,
        completion=completion,
        chosen=chosen,
        rejected=rejected,
        is_chat=is_chat,
        possible_prompts=phrases,
    )


def _pair(source: Source, present: dict[str, str], kinds: Kinds) -> tuple[str | None, str | None]:
    rejected = source.rejected or next((present[key] for key in PAIRS if key in present), None)
    if not rejected:
        return None, None
    usual = PAIRS.get(last_part(rejected), ("chosen",))
    chosen = source.chosen or next((present[key] for key in usual if key in present), None)
    # ShareGPT's conversation lacks its answer. Any other is whole, and to name only it is to ask for it alone.
    is_whole = not chosen or chosen == source.messages or kinds.get(chosen) == "chat"
    if is_whole and source.messages and not (source.chosen or source.rejected):
        return None, None
    chosen = chosen or source.messages
    return (chosen, rejected) if chosen else (None, None)


def _strings_are_turns(source: Source, prompt: str | None, kinds: Kinds) -> bool:
    """TRL joins a `prompt` to its answer as they are. The tools that use the other names apply a template."""
    if source.prompt_format:
        return source.prompt_format == "chat"
    if not prompt or kinds.get(prompt) == "ids":
        return False
    return last_part(prompt) == "instruction" or (not source.prompt and last_part(prompt) != "prompt")
