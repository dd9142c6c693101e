"""DeepSpeed on the CPU. It chooses its accelerator when it is imported, and takes seconds to import."""

import os

from tests.support.ranks import preload

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # DeepSpeed compiles a few helpers

preload("tests.frameworks.deepspeed.support", "tests.integrations.trainers")
