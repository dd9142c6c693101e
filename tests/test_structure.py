"""What keeps the package easy to find one's way in, beyond the import contracts."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import distckpt

PACKAGE = Path(distckpt.__file__).parent
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
}


def imported_by(tree):
    """Also inside functions, and for the type checker alone."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{name.name}" for name in node.names)
            yield from (name if name in TREES else node.module for name in submodules)


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: TREES.keys() & set(imported_by(tree)) for name, tree in TREES.items()}
    order = list(TopologicalSorter(graph).static_order())  # raises with the circle, if there is one
    assert order.index("distckpt.state.binding") < order.index("distckpt.state.adapters.base")


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for name, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(name)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
