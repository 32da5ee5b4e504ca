"""The functions that a recipe names, and the modules beside it."""

import pickle
import sys
import types

import pytest
from support import run, texts_of, write_parquet

import megatron_mmdata as mm
from megatron_mmdata.runtime.user_code import import_function

TAG = "def f(record): return {'text': record['text'] + WORD}\n"
LAYOUTS = {
    "a module": ("prep:f", {"prep.py": "WORD = '@'\n" + TAG}),
    "a sibling": ("prep:f", {"prep.py": "from words import WORD\n" + TAG, "words.py": "WORD = '@'"}),
    "a sibling imported late": (
        "prep:f",
        {
            "prep.py": "def f(record):\n  import lib.words\n  return {'text': record['text'] + lib.words.WORD}",
            "lib/words.py": "WORD = '@'",
        },
    ),
    "a package": (
        "steps.clean:f",
        {
            "steps/__init__.py": "",
            "steps/clean.py": "from .middle import WORD\n" + TAG,
            "steps/middle.py": "import steps.words as words\nWORD = words.WORD",
            "steps/words.py": "WORD = '@'",
        },
    ),
}


def recipe_in(folder, function, files):
    """An @ in the files stands for the folder's name."""
    write_parquet(folder / "a.parquet", ["from "])
    for name, source in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source.replace("@", folder.name))
    keys = {"seq_length": 32, "tokenizer": "bytes", "sources": {"path": "a.parquet", "map": function}}
    return mm.Recipe.from_dict(keys, folder=folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_recipe_gets_the_code_beside_it(tmp_path, layout):
    names = ["one", "v2.é"]
    recipes = [recipe_in(tmp_path / name, *LAYOUTS[layout]) for name in names]
    functions = [import_function("map", LAYOUTS[layout][0], recipe.folder).call for recipe in recipes]
    assert [function({"text": ""})["text"] for function in functions] == names
    assert [texts_of(recipe) for recipe in recipes] == [[f"from {name}"] for name in names]


def test_a_recipe_does_not_get_the_code_beside_another(tmp_path):
    assert texts_of(recipe_in(tmp_path / "one", *LAYOUTS["a module"])) == ["from one"]
    with pytest.raises(mm.RecipeError, match=r"No module named 'prep'\)\. Put its module beside the recipe"):
        mm.Stream(recipe_in(tmp_path / "two", "prep:f", {}))


def test_a_missing_submodule_has_its_plain_name(tmp_path):
    with pytest.raises(mm.RecipeError, match=r"No module named 'steps\.nope'"):
        mm.Stream(recipe_in(tmp_path, "steps.nope:f", {"steps/__init__.py": ""}))


@pytest.mark.launch
def test_functions_and_streams_unpickle_in_a_new_process(tmp_path):
    recipes = [recipe_in(tmp_path / name, *LAYOUTS["a sibling imported late"]) for name in ("one", "two")]
    pairs = [(import_function("map", "prep:f", recipe.folder).call, mm.Stream(recipe)) for recipe in recipes]
    (tmp_path / "pairs").write_bytes(pickle.dumps(pairs))
    script = "import pickle\nfor f, _ in pickle.load(open('pairs', 'rb')): print(f({'text': ''})['text'])"
    assert run([sys.executable, "-c", script], cwd=tmp_path, timeout=120).split()[-2:] == ["one", "two"]
    assert len(list(tmp_path.rglob("*.index"))) == 2


def test_a_module_can_load_a_pickle_of_its_siblings_class(tmp_path):
    files = {
        "tagging.py": "class Tagger:\n  word = '@'",
        "prep.py": "import pickle\nWORD = pickle.loads(b'ctagging\\nTagger\\n.').word\n" + TAG,
    }
    assert texts_of(recipe_in(tmp_path / "one", "prep:f", files)) == ["from one"]


def test_two_modules_of_one_name_are_refused_unless_they_are_the_same(tmp_path, monkeypatch):
    files = {"shared_prep.py": "WORD = '@'\n" + TAG}
    recipe_in(tmp_path / "installed", "shared_prep:f", files)
    monkeypatch.syspath_prepend(tmp_path / "installed")
    with pytest.raises(mm.RecipeError, match=r"local/shared_prep\.py would not be used.*installed/shared_prep\.py"):
        mm.Stream(recipe_in(tmp_path / "local", "shared_prep:f", files))
    with pytest.raises(mm.RecipeError, match=r"inner/shared_prep\.py would not be used"):
        mm.Stream(recipe_in(tmp_path / "inner", "prep:f", files | {"prep.py": "from shared_prep import f"}))
    same = {"shared_prep.py": "WORD = 'installed'\n" + TAG}
    assert texts_of(recipe_in(tmp_path / "same", "shared_prep:f", same)) == ["from installed"]
    beside_a_library = {"prep.py": "import json\nWORD = json.loads('\"@\"')\n" + TAG, "json.py": ""}
    assert texts_of(recipe_in(tmp_path / "library", "prep:f", beside_a_library)) == ["from library"]


def test_a_function_that_is_typed_again_in_a_notebook_is_run_again(tmp_path, monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    recipe = recipe_in(tmp_path, "__main__:f", {})
    cells = {
        "WORD = 'a'\n" + TAG: "from a",
        "WORD = 'b'": "from b",
        "g = lambda text: text.upper()\nf = lambda record: {'text': g(record['text'])}": "FROM ",
        "g = lambda text: text.title()": "From ",
    }
    for cell, expected in cells.items():
        exec(cell, vars(notebook))
        assert texts_of(recipe) == [expected]
