"""What the fork server imports once, so that starting a rank takes milliseconds."""

import gc

import pytest  # noqa: F401
import s3fs  # noqa: F401 (it starts no thread and no connection, and fsspec still imports it by name)
import torch._dynamo
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor.parallel  # noqa: F401

import distckpt.manager  # noqa: F401

gc.freeze()  # or each collection in a rank would walk all of this, and copy its pages
