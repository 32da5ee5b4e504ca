"""Bounds the work of a chat template, which is a program and may loop or write without end.

The limits count steps and characters, and not time, so that every machine refuses the same conversations.
"""

from collections.abc import Iterable, Mapping, Sized
from contextvars import ContextVar
from typing import Any, TypeVar

import jinja2.sandbox
from jinja2 import nodes
from jinja2.runtime import Context

from ..errors import RecipeError
from ..formats.records import Bad

MAX_STEPS = 1 << 20
"""The most turns that a template's loops may take while it renders one conversation."""
STEPS_PER_CALL = 8
"""A call of a macro or a method costs about as much as so many turns."""
MAX_SIZE = 1 << 24
"""The most characters that a template may write for one conversation, or hold in a string or a list."""
ALLOWANCE = 32
"""Each character of the conversation raises both limits by this much."""
MAX_POWER_BITS = 1 << 12
LONG_CONVERSATION = 1 << 16
"""A conversation of more characters than this may be to blame, and not the template."""

T = TypeVar("T")


class OverBudget(Exception):
    """OverBudget ends a run of a template that has passed a limit. Its message says what the template does."""


class Budget:
    """A Budget is what one run of a template may spend. It applies to the thread that is inside its `with` block."""

    def __init__(self, variables: Mapping[str, object]) -> None:
        self.max_size = MAX_SIZE
        self._max_steps = MAX_STEPS
        self._steps = 0
        self._variables = variables
        self._input_size: int | None = None

    def __enter__(self) -> None:
        self._token = _BUDGET.set(self)

    def __exit__(self, *_: object) -> None:
        _BUDGET.reset(self._token)

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._max_steps:
            self._add_allowance()
            if self._steps > self._max_steps:
                raise OverBudget(f"takes more than the limit of {self._max_steps:,} steps")

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            self._add_allowance()
            if size > self.max_size:
                raise OverBudget(f"makes more than the limit of {self.max_size:,} characters")

    def refusal(self, error: OverBudget) -> Exception:
        """Returns the error for a run that has passed a limit. A faulty template must not be tried on every record."""
        if (self._input_size or 0) > LONG_CONVERSATION:
            return Bad(f"the chat template {error} for it")
        return RecipeError(f"The chat template {error} for a short conversation. Mend its loops in `chat_template`.")

    def _add_allowance(self) -> None:
        """Measures the conversation, which is left until a limit is reached because nearly no run does that."""
        if self._input_size is None:
            self._input_size = len(repr(self._variables))
            self._max_steps += ALLOWANCE * self._input_size
            self.max_size += ALLOWANCE * self._input_size


_BUDGET: ContextVar[Budget] = ContextVar("budget")


def charge_call() -> None:
    _BUDGET.get().spend(STEPS_PER_CALL)


class LimitedSandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """A LimitedSandbox charges the current Budget for what a template does. The template must be `compiled` by it."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters.update({LOOP_FILTER: _charge_loop, VALUE_FILTER: _check_value})
        del self.globals["lipsum"]  # It writes random words, as many as it is asked for.

    def compiled(self, tree: nodes.Template) -> jinja2.Template:
        return self.from_string(_with_limits(tree))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        charge_call()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_POWER_BITS:
                raise OverBudget(f"makes a number past the limit of {MAX_POWER_BITS:,} bits")
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, Sized) and isinstance(count, int):
                _BUDGET.get().check_size(len(repeated) * count)
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:  # type: ignore[override]
        """Joins what a macro or a block has written."""
        pieces = list(pieces)
        _BUDGET.get().check_size(sum(map(len, pieces)))
        return "".join(pieces)


LOOP_FILTER = "charge_loop"
VALUE_FILTER = "check_value"
_SEQUENCES = (list, str, tuple, range)


def _with_limits(tree: nodes.Template) -> nodes.Template:
    """Makes a parsed template report each loop, and each joined value that it keeps and so could join again."""
    for loop in list(tree.find_all(nodes.For)):
        loop.iter = filtered(loop.iter, LOOP_FILTER)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = _checked(assignment.node)
    for call in list(tree.find_all(nodes.Call)):
        call.args = [_checked(argument) for argument in call.args]
        for keyword in call.kwargs:
            keyword.value = _checked(keyword.value)
    return tree


def _checked(value: Any) -> Any:
    kinds = (nodes.Add, nodes.Concat)
    may_grow = isinstance(value, kinds) or value.find(kinds) is not None
    return filtered(value, VALUE_FILTER) if may_grow else value


def filtered(value: Any, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno, environment=value.environment)


# Jinja would run a filter that takes no context while it compiles, if its input is a constant.


@jinja2.pass_context
def _charge_loop(_: Context, items: Iterable[T]) -> Iterable[T]:
    listed = items if isinstance(items, _SEQUENCES) else list(items)
    if listed:
        _BUDGET.get().spend(len(listed))
    return listed


@jinja2.pass_context
def _check_value(_: Context, value: T) -> T:
    if isinstance(value, _SEQUENCES):
        _BUDGET.get().check_size(len(value))
    return value
