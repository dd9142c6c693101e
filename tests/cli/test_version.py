"""The command, the check's report and each manifest name the release that the changelog leads with."""

import re

import distckpt
from tests.format.reader import Reader
from tests.test_docs import ROOT

RELEASE = re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]


def test_the_package_and_the_command(cli):
    assert distckpt.__version__ == RELEASE
    assert cli("--version").out == f"distckpt {RELEASE}\n"


def test_a_manifest(run):
    newest = distckpt.list_checkpoints(run)[-1]
    assert Reader(run / f"step-{newest.step:08}").manifest["commit"]["written_by"] == RELEASE


def test_the_checks_report(cli, tmp_path):
    assert cli.json("check", tmp_path / "run", "--size", "1MB")["version"] == RELEASE
