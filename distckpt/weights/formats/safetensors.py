"""Other people's safetensors files.

The library parses and checks the header. The bytes are read here, because the library cannot read into a live tensor,
and to give a rank its slice it either maps the file, which is slow on network filesystems, or reads the whole tensor.
"""

import math
from pathlib import Path

import torch
from safetensors import safe_open

from distckpt.format.safetensors import DTYPE_CODES
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights.formats import limits
from distckpt.weights.formats.blobs import Blob, StoredTensor

_DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for name, code in DTYPE_CODES.items() if hasattr(torch, name)
}


def is_safetensors(head: bytes) -> bool:
    """Given a file's first bytes: the header's length in eight, and the start of its JSON."""
    return head[4:9] == b"\0\0\0\0{"


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    blob = Blob.of_file(path)
    offset = 8 + int.from_bytes(blob.read(8), "little")
    tensors: dict[str, LazyTensor] = {}
    with safe_open(path, "numpy") as file:  # for "pt" it would map the whole file as a storage
        notes = file.metadata() or {}
        for name in file.offset_keys():  # the library has checked that each tensor starts where the last one ends
            stored = file.get_slice(name)
            shape, code = stored.get_shape(), stored.get_dtype()
            limits.check_shape(shape)
            if code not in _DTYPES:
                raise ValueError(f"{name} has the dtype {code}, which distckpt cannot read with this torch")
            size = math.prod(shape) * _DTYPES[code].itemsize
            tensors[name] = StoredTensor(blob.part(offset, size), _DTYPES[code], shape)
            offset += size
    # `save_model` stores tied weights once, and notes the other names.
    tied = {name: tensors[first] for name, first in notes.items() if first in tensors and name != "format"}
    return tensors | {name: tensor for name, tensor in tied.items() if name not in tensors}
