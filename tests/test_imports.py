"""Imports point one way."""

import ast

import pytest
from support import ROOT

PACKAGE = ROOT / "megatron_mmdata"
LAYERS = """errors compat keys _native runtime storage config plan formats media encode index batch ops stream loader
adapters plugin demo reports cli run __main__ __init__""".split()  # noqa: SIM905


def imports_of(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom | ast.Import)]


def test_no_module_imports_from_a_layer_above_it():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in imports_of(path):
            if getattr(node, "level", 0) == len(parts):
                for layer in [node.module.partition(".")[0]] if node.module else [name.name for name in node.names]:
                    assert LAYERS.index(layer) <= LAYERS.index(parts[0]), f"{path} imports {layer}"


@pytest.mark.parametrize(
    ("folders", "names"),
    [
        (["plan"], {"torch", "storage", "os", "pathlib"}),
        (["plan", "formats", "media", "encode", "index", "batch"], {"Recipe"}),
    ],
)
def test_the_lower_layers_get_small_specs_and_the_plan_only_integers(folders, names):
    for path in (path for folder in folders for path in (PACKAGE / folder).glob("*.py")):
        for node in imports_of(path):
            imported = {*(getattr(node, "module", None) or "").split("."), *(name.name for name in node.names)}
            assert not imported & names, path
