"""A tree of JSON and its tensors back to values. Nothing in a tree can name code that the user has not registered."""

import base64
import collections
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from distckpt.errors import StateMismatchError
from distckpt.format.nodes import Node, contents_of, fields_of, is_flat, nodes_in, tag_of
from distckpt.tensors import internals
from distckpt.values import objects
from distckpt.values.encode import FACTORIES, MAPPINGS, NAMESPACES, PATHS, SEQUENCES
from distckpt.values.objects.plain import without_classes
from distckpt.values.objects.registry import codec_named
from distckpt.values.subclass_nodes import InParts, SavedSubclass

# Tags whose fields are decoded as they are even by a lazy reader; the others need the bytes of their tensors.
_TRANSPARENT = {
    *SEQUENCES,
    *MAPPINGS,
    *NAMESPACES,
    "defaultdict",
    "deque",
    "module",
    "optimizer",
    "stateful",
    "inner",
    "per_rank",
}


def _no_tensors(node: Node) -> torch.Tensor:
    raise ValueError(f"a {tag_of(node)} where none can be")


def decode(
    node: Node, fetch: Callable[[Node], torch.Tensor] = _no_tensors, lazily: Callable[[Node], Any] | None = None
) -> Any:
    """`fetch` gives the tensor for a "tensor" or "subclass" node. `lazily` stands in for it where no bytes are needed.

    A lazy reader wants the weights, and must not be stopped by a class that only the training script knows. It gets
    the contents of every object.
    """
    return _decode(without_classes(node) if lazily else node, fetch, lazily)


def tensors_that_cannot_wait(node: Node) -> list[Node]:
    """The "tensor" nodes that a lazy `decode` fetches, such as the bytes of an array."""
    found: list[Node] = []
    stack = [without_classes(node)]
    while stack:
        node = stack.pop()
        tag = tag_of(node)
        if type(node) is dict:
            stack += node.values()
        elif tag in _TRANSPARENT or tag in ("parameter", "variable"):
            stack += () if is_flat(fields := fields_of(node)) else fields
        elif tag not in (None, "tensor", "subclass"):
            found += (inner for inner in nodes_in(node) if inner[0] == "tensor")
    return found


def _decode(node: Node, fetch: Callable[[Node], torch.Tensor], lazily: Callable[[Node], Any] | None) -> Any:
    if type(node) is dict:
        return {key: _decode(item, fetch, lazily) for key, item in node.items()}
    if type(node) is not list:
        return node
    tag = str(node[0])
    if tag == "tensor":
        return (lazily or fetch)(node)
    if tag == "subclass":
        saved = SavedSubclass.of(node)
        return InParts(saved) if lazily and saved else fetch(node)
    if tag in SEQUENCES and is_flat(node):
        return SEQUENCES[tag](node[1:])
    if lazily and tag in ("parameter", "variable"):
        return _decode(contents_of(node), fetch, lazily)
    fields = [_decode(field, fetch, lazily if tag in _TRANSPARENT else None) for field in node[1:]]
    if tag in SEQUENCES:
        return SEQUENCES[tag](fields)
    if tag == "custom":
        return fields[1] if lazily else _custom(*fields)
    return _BUILDERS[tag](*fields)


def _custom(name: str, plain: Any) -> Any:
    codec = codec_named(name)
    try:
        return codec.decode(plain)
    except Exception as error:  # the program's fault, so no reason to go back to an older step
        raise StateMismatchError(f"the decode function of {name} failed: {type(error).__name__}: {error}") from error


def _object(name: str, contents: Any, details: dict[str, Any]) -> Any:
    cls, kind = objects.resolve(name)
    return kind.build(cls, contents, details)


def _exactly(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"expected {kind}, found {type(value).__name__}")
    return value


def _torch_constant(name: str) -> Any:
    """A dtype, a layout or a scheme of quantization. The grammar of trees allows no other name."""
    if name not in vars(torch):
        raise StateMismatchError(f"the checkpoint holds torch.{name}, which this torch lacks: upgrade it")
    return vars(torch)[name]


def _mapping(kind: Any, items: dict[Any, Any], metadata: Any) -> Any:
    mapping = kind(_exactly(dict, items))
    if metadata is not None:
        mapping._metadata = metadata
    return mapping


def _bytes(data: str | torch.Tensor) -> bytes:
    return base64.b64decode(data) if isinstance(data, str) else data.cpu().numpy().tobytes()


def _numpy_dtype(description: Any) -> "np.dtype[Any]":
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of objects")
    return dtype


def _array(description: Any, shape: tuple[int, ...], fortran: bool, data: torch.Tensor) -> Any:
    dtype = _numpy_dtype(description)
    array = (data.cpu().numpy().view(dtype) if data.numel() else np.empty(0, dtype)).reshape(shape)
    return np.asfortranarray(array) if fortran else array


def _scalar(description: Any, data: bytes) -> Any:
    dtype = _numpy_dtype(description)
    return np.frombuffer(bytearray(_exactly(bytes, data)), dtype)[0] if dtype.itemsize else dtype.type()


def _sparse(layout: str, shape: torch.Size, coalesced: bool, *parts: torch.Tensor) -> torch.Tensor:
    if layout == "sparse_coo":
        indices, values = parts
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
    compressed, plain, values = parts
    kind = _torch_constant(layout)
    return torch.sparse_compressed_tensor(compressed, plain, values, shape, layout=kind, check_invariants=True)


def _quantized(integers: torch.Tensor, dtype: torch.dtype, shape: torch.Size, *parameters: Any) -> torch.Tensor:
    if not integers.numel() <= shape.numel() <= 4 * integers.numel() or "qint" not in str(dtype).replace("qu", "q"):
        raise ValueError("a quantized tensor does not match its integers")
    return internals.quantized(integers, dtype, shape, *parameters)


def _optimizer(saved: dict[str, Any]) -> dict[str, Any]:
    groups = {index: {**settings, "params": []} for index, settings in saved["groups"].items()}
    for name, (_, group, *_) in sorted(saved["params"].items(), key=lambda item: item[1][0]):
        groups[str(group)]["params"].append(name)
    firsts = {index.partition(":")[0]: index for index in reversed(groups)}.values()
    used = [group for index, group in groups.items() if group["params"] or index in firsts]
    extra = saved["extra"] if isinstance(saved.get("extra"), dict) else {}
    return {"state": saved["state"] | saved["other_state"], "param_groups": used, **extra}


def _generator(kind: str, state: torch.Tensor) -> Any:
    if kind.startswith("torch"):
        return state
    plain = json.loads(_bytes(state))
    return (plain[0], tuple(plain[1]), plain[2]) if kind == "python" else plain


_BUILDERS: dict[str, Callable[..., Any]] = {
    "float": lambda text: float(_exactly(str, text)),
    "int": lambda text: int(text, 16),
    "complex": complex,
    "bytes": _bytes,
    "bytearray": lambda data: bytearray(_bytes(data)),
    "dict": lambda *fields: dict(zip(fields[::2], fields[1::2], strict=True)),
    "OrderedDict": lambda items, metadata: _mapping(collections.OrderedDict, items, metadata),
    "Counter": lambda items, metadata: _mapping(collections.Counter, items, metadata),
    "defaultdict": lambda items, factory: collections.defaultdict(
        factory and FACTORIES[factory], _exactly(dict, items)
    ),
    "deque": lambda items, maxlen: collections.deque(_exactly(list, items), maxlen),
    **dict.fromkeys(("dtype", "qscheme", "layout"), _torch_constant),
    "device": lambda name: torch.device(_exactly(str, name)),
    **PATHS,
    **{name: lambda items, kind=kind: kind(**items) for name, kind in NAMESPACES.items()},
    "ndarray": _array,
    "scalar": _scalar,
    "parameter": lambda tensor, requires_grad: torch.nn.Parameter(tensor.detach(), requires_grad),
    "variable": lambda tensor, requires_grad: tensor.detach().requires_grad_(requires_grad),
    "lazy": torch.nn.UninitializedParameter,
    "meta": lambda dtype, shape: torch.empty(shape, dtype=_torch_constant(dtype), device="meta"),
    "nested": lambda *parts: torch.nested.nested_tensor([_exactly(torch.Tensor, part) for part in parts]),
    "mkldnn": lambda dense: dense.to_mkldnn(),
    "sparse": _sparse,
    "quantized": _quantized,
    "object": _object,
    "module": lambda saved: _mapping(collections.OrderedDict, saved["state"], saved["metadata"]),
    "optimizer": _optimizer,
    "stateful": lambda value: value,
    "inner": lambda value: value,
    "per_rank": lambda value: value,
    "generator": _generator,
}
