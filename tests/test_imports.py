"""Imports point one way."""

import ast

from support import ROOT

LAYERS = """errors keys launch progress _native storage schema media_recipe recipe topology formats media encode index
plan batch ops parallel plugin demo reports cli run __main__ __init__""".split()  # noqa: SIM905


def test_no_module_imports_from_a_layer_above_it():
    package = ROOT / "megatron_mmdata"
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for layer in [node.module.partition(".")[0]] if node.module else [name.name for name in node.names]:
                    assert LAYERS.index(layer) <= LAYERS.index(parts[0]), f"{path} imports {layer}"
