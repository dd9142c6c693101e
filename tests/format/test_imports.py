"""What importing distckpt costs."""

import subprocess
import sys

from tests.format.samples import FIXTURES

HEAVY = {"torch", "numpy", "typer", "click", "rich", "lightning", "fsspec", "s3fs", "botocore", "safetensors"}


def test_importing_and_listing_load_neither_torch_nor_the_command_nor_the_extras():
    code = "import sys, distckpt as d; d.Keep(last=1); assert d.list_checkpoints(sys.argv[1]); print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", code, FIXTURES / "ddp"], capture_output=True, text=True, check=True)
    loaded = set(ran.stdout.split())
    assert "distckpt.format" in loaded
    assert loaded & HEAVY == set()
