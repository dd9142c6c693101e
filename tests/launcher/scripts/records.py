"""How the scripts here report to their test."""

import json
import os
import sys
from pathlib import Path

FOLDER = Path(os.environ["RECORDS"])
RANK, RESTARTS = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
FORKED = "distckpt.launcher.server" in sys.modules


def record(name, value):
    part = FOLDER / f"{name}.{os.getpid()}.part"
    part.write_text(json.dumps(value))
    part.rename(FOLDER / f"{name}.json")
