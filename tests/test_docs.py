"""Every Python block of the README and the manual runs: in page order, in one namespace, in an empty folder."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch.distributed as dist

from distckpt import list_checkpoints, open_checkpoint
from tests.support.ranks import run_ranks
from tests.support.training import assert_same

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- (?:not run|run with \w+) -->\s*)?^( *)```python\n(.*?)^\2```", re.MULTILINE | re.DOTALL)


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


@pytest.mark.slow
def test_a_copy_of_the_example_resumes_bit_for_bit_under_torchrun(tmp_path):
    shutil.copy(ROOT / "example.py", tmp_path / "train.py")
    run = tmp_path / "checkpoints"

    def train():
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "train.py"]
        subprocess.run(torchrun, cwd=tmp_path, check=True)
        return open_checkpoint(run, 160).read("model"), open_checkpoint(run, "best").info.metrics

    undisturbed = train()
    for info in list_checkpoints(run):
        if info.step > 100:
            shutil.rmtree(info.path)
    assert_same(train(), undisturbed)
    assert open_checkpoint(run, 160).manifest.commit.restarts == 1


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")]
    texts = {page: re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text()) for page in pages}
    broken = []
    for page, text in texts.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            headings = re.findall(r"(?m)^#+ (.*)", texts.get(target, ""))
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_a_failing_example_is_reported_with_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "```python\na = 1\n```\n<!-- not run -->\n```python\na = 2\n```\n- ```\n  ```python\n  1 / (a - 1)\n  ```\n"
    )
    with pytest.raises(AssertionError, match=r'(?s)page.md", line 10.*ZeroDivisionError'):
        run_ranks(1, run_page, page, tmp_path)
