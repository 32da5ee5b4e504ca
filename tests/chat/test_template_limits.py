"""A chat template that loops or writes without end is refused at a limit, and a long conversation is not."""

import json

import pytest
from support import documents_of, recipe_for

import megatron_mmdata as mm

TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content }}<eod>{% endfor %}"
MANY = "{% for i in range(100000) %}"


def chats(folder, *conversations):
    lines = []
    for words in conversations:
        roles = ["user", "assistant"] * len(words)
        lines.append({"messages": [{"role": role, "content": text} for role, text in zip(roles, words, strict=False)]})
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "a.jsonl"


@pytest.mark.parametrize(
    ("fault", "unit"),
    [
        (MANY * 2 + "{% endfor %}" * 2, "steps"),
        ("{% if messages[0].content == 'loop' %}" + MANY * 2 + "{% endfor %}" * 2 + "{% endif %}", "steps"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "steps"),
        (MANY + "x" * 1000 + "{% endfor %}", "characters"),
        ("{% set all %}" + MANY + "x" * 1000 + "{% endfor %}{% endset %}", "characters"),
        ("{% set ns = namespace(s='x') %}" + MANY + "{% set ns.s = ns.s ~ ns.s %}{% endfor %}", "characters"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('x') }}", "characters"),
        ("{{ 'x' * 10 ** 11 }}", "characters"),
        ("{{ 10 ** (10 ** 10) }}", "bits"),
    ],
    ids=range(9),
)
def test_a_template_without_bound_is_refused(tmp_path, fault, unit):
    with pytest.raises(mm.RecipeError, match=f"chat template .* limit of [0-9,]+ {unit}"):
        mm.Stream(recipe_for(chats(tmp_path, ["loop", "a"]), chat_template=fault + TURNS))


def test_the_limits_grow_with_the_conversation_and_a_long_one_is_to_blame(tmp_path):
    by_character = "{% for n in range(30) %}{% for c in messages[-1].content %}{% break %}{% endfor %}{% endfor %}"
    path = chats(tmp_path, ["q", "a" * 50_000])
    assert len(documents_of(recipe_for(path, chat_template=by_character + TURNS, overlong="truncate"))) == 1

    squared = "{% for c in messages[0].content %}{% for d in messages[0].content %}{% break %}{% endfor %}{% endfor %}"
    path = chats(tmp_path, ["q", "a"], ["q" * 100_000, "a"])
    assert len(documents_of(recipe_for(path, chat_template=squared + TURNS, max_bad=0.5))) == 1
