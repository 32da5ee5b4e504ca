"""Imports point one way."""

import ast
import graphlib

import pytest
from support import ROOT

PACKAGE = ROOT / "megatron_mmdata"
LAYERS = """errors compat keys _native runtime storage recipe plan formats sources media tokenize chat
examples encode index batch ops stream models loader plugin demo cli run __main__ __init__
""".split()  # noqa: SIM905


def imports_of(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom | ast.Import)]


def modules_imported_by(path):
    """The files of the package that it imports anywhere, also inside a function or for type checking alone."""
    for node in imports_of(path):
        if getattr(node, "level", 0):
            place = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for each in (place, *(place / name.name for name in node.names)):
                if each.with_suffix(".py").is_file():
                    yield each.with_suffix(".py")


def test_no_module_imports_from_a_layer_above_it():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for imported in modules_imported_by(path):
            other = imported.relative_to(PACKAGE).with_suffix("").parts[0]
            assert LAYERS.index(other) <= LAYERS.index(layer), f"{path} imports {imported}"


def test_no_files_import_each_other_in_a_circle():
    graph = {path: set(modules_imported_by(path)) for path in PACKAGE.rglob("*.py")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["plan"], {"torch", "storage", "os", "pathlib"}),
        (LAYERS[LAYERS.index("plan") : LAYERS.index("stream")], {"Recipe"}),
    ],
)
def test_the_lower_layers_get_small_specs_and_the_plan_only_integers(folders, names):
    for path in (path for folder in folders for path in (PACKAGE / folder).rglob("*.py")):
        for node in imports_of(path):
            imported = {*(getattr(node, "module", None) or "").split("."), *(name.name for name in node.names)}
            assert not imported & names, path
