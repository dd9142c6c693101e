"""The import contract lists the modules that may communicate. A group can also be reached without an import."""

import ast
from fnmatch import fnmatch
from pathlib import Path

import pytest

import distckpt

COLLECTIVES = {"all_gather", "run_on_all", "on_any_rank", "barrier", "broadcast", "channel"}
ROOT = Path(__file__).parents[2]


def uses_a_group(path):
    """Whether it has a call such as `run.group.barrier(...)`. Lightning's strategies have methods of the same names."""
    return any(
        isinstance(node, ast.Attribute) and node.attr in COLLECTIVES and "strategy" not in ast.unparse(node.value)
        for node in ast.walk(ast.parse(path.read_text()))
    )


def test_only_the_modules_of_the_import_contract_use_a_group():
    tomllib = pytest.importorskip("tomllib", reason="it came with Python 3.11")
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [allowed] = [each["allowed_importers"] for each in contracts if each["name"] == "Only these modules communicate"]
    package = Path(distckpt.__file__).parent
    users = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for path in package.rglob("*.py")
        if uses_a_group(path)
    }
    assert "distckpt.run.garbage" in users  # which imports nothing of comm
    assert {name for name in users if not any(fnmatch(name, pattern) for pattern in allowed)} == set()
