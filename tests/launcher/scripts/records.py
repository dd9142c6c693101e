"""How the scripts here report to their test."""

import json
import os
from pathlib import Path

FOLDER = Path(os.environ["RECORDS"])
RANK, RESTARTS = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])


def record(name, value):
    part = FOLDER / f"{name}.{os.getpid()}.part"
    part.write_text(json.dumps(value))
    part.rename(FOLDER / f"{name}.json")
