"""Shards, against the safetensors library and against damage."""

import pytest
import safetensors.torch
import torch
import xxhash

from distckpt.errors import CorruptCheckpointError
from distckpt.format.manifest import ITEM_SIZES, Shard
from distckpt.format.safetensors import PORTABLE_DTYPE_CODES
from distckpt.format.shard import BLOCK, CHUNK, blank_header, fill_header, parse_header, read_shard
from distckpt.storage import open_storage


def shard_of(contents, data):
    header = blank_header(contents)
    file = bytearray(header + data)
    return file, Shard("node", len(header), len(data), fill_header(memoryview(file), len(header)), (), None)


def read(folder, shard):
    return b"".join(bytes(part) for part in read_shard(open_storage(folder), "file", shard))


@pytest.mark.parametrize("dtype", [*PORTABLE_DTYPE_CODES, "complex128"])
def test_safetensors_opens_it(tmp_path, dtype):
    data, name = bytes([1, 0, 0] * 2 * ITEM_SIZES[dtype]), 'a "b"\\é'
    file, shard = shard_of([(name, dtype, (2, 3), len(data))], data)
    (tmp_path / "file").write_bytes(file)
    tensor = safetensors.torch.load_file(tmp_path / "file")[name]
    expected = (getattr(torch, dtype), (2, 3)) if dtype in PORTABLE_DTYPE_CODES else (torch.uint8, (len(data),))
    assert (tensor.dtype, tensor.shape) == expected
    assert tensor.view(torch.uint8).numpy().tobytes() == data
    assert shard.header_size % 4096 == 0


def test_item_sizes_are_torchs():
    known = {name: size for name, size in ITEM_SIZES.items() if hasattr(torch, name)}
    assert known == {name: getattr(torch, name).itemsize for name in known}


def test_damage_anywhere_is_found_and_names_the_file(tmp_path):
    size = CHUNK + BLOCK + 5
    file, shard = shard_of([("a", "uint8", (size,), size)], bytes(size))
    (tmp_path / "file").write_bytes(file)
    assert read(tmp_path, shard) == file
    places = (0, 50, shard.header_size - 1, shard.header_size, shard.header_size + CHUNK, len(file) - 1)
    for damaged in (*(file[:at] + b"\x07" + file[at + 1 :] for at in places), file[:-1], file + b"\0", b""):
        (tmp_path / "file").write_bytes(damaged)
        with pytest.raises(CorruptCheckpointError, match=f"{tmp_path}/file"):
            read(tmp_path, shard)
    (tmp_path / "file").unlink()
    with pytest.raises(CorruptCheckpointError, match="missing"):
        read(tmp_path, shard)


@pytest.mark.parametrize("text", [b"{}", b"[]", b"\xff", b'{"__metadata__":{"xxh3":"00"}}', b"[" * 5000], ids=range(5))
def test_a_header_without_the_checksums_is_refused(text):
    header = len(text).to_bytes(8, "little") + text
    with pytest.raises(CorruptCheckpointError, match="lacks the checksums"):
        parse_header(header, Shard("node", len(header), 1, xxhash.xxh3_64_hexdigest(header), (), None), "file")
