"""Imports point one way, and the trainer knows no algorithm's parts."""

import ast
import re
from pathlib import Path

import ma2rl

PACKAGE = Path(ma2rl.__file__).parent
GUIDE = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
# The guide's table is the rule: a part may import only from those above it.
LAYERS = re.findall(r"^\| `(\w+)(?:/|\.py)` \|", GUIDE, re.MULTILINE)


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((stem + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "ma2rl" and len(name) > 1)


def test_a_part_imports_only_from_those_above_it_in_the_guide():
    files = [path for path in PACKAGE.rglob("*.py") if not layer_of(path).startswith("__")]
    assert set(map(layer_of, files)) == set(LAYERS)
    upwards = {
        (str(path.relative_to(PACKAGE)), layer)
        for path in files
        for layer in imported_layers(path)
        if LAYERS.index(layer) > LAYERS.index(layer_of(path))
    }
    assert not upwards


def test_only_algorithms_and_displays_name_a_skill_or_a_vae():
    naming = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if re.search("skill|vae", path.read_text(encoding="utf-8"), re.IGNORECASE)
        and layer_of(path) not in ("algorithms", "replay")
    }
    assert naming == {"core/network.py"}  # It has a field for display.
