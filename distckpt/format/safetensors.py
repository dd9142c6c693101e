"""The safetensors header, for shards and for exports alike.

The library cannot write for us: it needs every tensor in memory, and it neither syncs nor aligns the data.
"""

import json
from collections.abc import Iterable, Mapping

from distckpt.format.geometry import Shape

MAX_HEADER_BYTES = 100_000_000  # the library's limit
METADATA = "__metadata__"  # the one name that no tensor can have

# By torch's name for the dtype. Every supported release of safetensors knows these.
PORTABLE_DTYPE_CODES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
DTYPE_CODES = PORTABLE_DTYPE_CODES | {
    "uint16": "U16", "uint32": "U32", "uint64": "U64", "complex64": "C64",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0",
}  # fmt: skip


def encode_header(metadata: Mapping[str, str], tensors: Iterable[tuple[str, str, Shape, int]], alignment: int) -> bytes:
    """What comes before the data of these (name, dtype, shape, bytes), which follow in this order.

    The metadata comes first, with no spaces. The header is padded so that the data starts at a multiple of `alignment`.
    """
    fields, offset = [f'"{METADATA}":{json.dumps(metadata, separators=(",", ":"))}'], 0
    for name, dtype, shape, nbytes in tensors:
        sizes = ",".join(map(str, shape))
        fields.append(
            f'{json.dumps(name)}:{{"dtype":"{DTYPE_CODES[dtype]}","shape":[{sizes}],'
            f'"data_offsets":[{offset},{offset + nbytes}]}}'
        )
        offset += nbytes
    text = ("{" + ",".join(fields) + "}").encode()
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text
