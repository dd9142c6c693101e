"""Every Python block of the README and the manual runs: in page order, in one namespace, in an empty folder."""

import os
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support.ranks import run_ranks

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^( *)```python\n(.*?)^\2```", re.MULTILINE | re.DOTALL)


def blocks(text):
    """Each is padded with empty lines, so that a traceback gives its line in the page."""
    found = (match for match in BLOCK.finditer(text) if not match[1])
    return ["\n" * text.count("\n", 0, match.start(3)) + textwrap.dedent(match[3]) for match in found]


def run_page(_, page, folder):
    dist.destroy_process_group()  # as under `python script.py`
    os.chdir(folder)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    for block in blocks(page.read_text()):
        exec(compile(block, str(page), "exec"), vars(main))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if blocks(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    run_ranks(1, run_page, page, tmp_path, timeout=280)


def test_a_failing_example_is_reported_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\na = 1\n```\n<!-- not run -->\n```python\na = 2\n```\n- ```\n  ```python\n  1 / (a - 1)\n  ```\n"
    )
    with pytest.raises(AssertionError, match=r'(?s)page.md", line 10.*ZeroDivisionError'):
        run_ranks(1, run_page, page, tmp_path)
