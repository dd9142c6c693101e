"""The grammar of trees: the JSON that describes an entry's values and names its tensors.

A tree that breaks it is damaged, whatever its checksum. The check looks only at the file, so its verdict never
depends on the machine, the installed torch or the program. It must accept all that any release has written.
"""

import re
import reprlib
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any

from distckpt.format.dtypes import ITEM_SIZES, QUANTIZED_DTYPES
from distckpt.format.nodes import Node, is_flat, tag_of

Rule = Callable[[Any], object]  # given JSON that is not yet known to be a node: true if it may stand in this place
MAX_NESTING = 400  # of JSON. One level of a saved value takes up to three, and a module's state counts anew

TORCH_NAMES = {
    "dtype": {*ITEM_SIZES, *QUANTIZED_DTYPES},
    "qscheme": {
        "per_tensor_affine",
        "per_tensor_symmetric",
        "per_channel_affine",
        "per_channel_symmetric",
        "per_channel_affine_float_qparams",
    },
    "layout": {"strided", "sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc", "_mkldnn", "jagged"},
}
_FACTORIES = {"int", "float", "bool", "str", "bytes", "deque", "list", "tuple", "set", "frozenset", "Size"}
_FACTORIES |= {"dict", "OrderedDict", "Counter"}
_UNHASHABLE = {"list", "set", "dict", "OrderedDict", "Counter", "defaultdict", "deque", "bytearray", "ndarray"}
_UNHASHABLE |= {"Namespace", "SimpleNamespace", "module", "optimizer"}


def check_trees(trees: Iterable[Node], tensors: Container[str]) -> None:
    """Raises ValueError unless the trees follow the grammar, and name only these tensors."""
    level = list(trees)
    for _ in range(MAX_NESTING):
        below: list[Any] = []
        for node in level:
            if type(node) is dict:
                below += node.values()
            elif type(node) is list and not _is_plain_tensor(node, tensors):
                _check_node(node, tensors)
                if node[0] != "tensor" and not is_flat(node):
                    below += node
        if not below:
            return
        level = below
    raise ValueError("it is nested too deeply")


def _is_plain_tensor(node: list[Any], tensors: Container[str]) -> bool:
    """Most nodes are, and this is much quicker than `_check_node`."""
    return len(node) == 2 and node[0] == "tensor" and type(node[1]) is str and node[1] in tensors


def _check_node(node: list[Any], tensors: Container[str]) -> None:
    form = FORMS.get(node[0]) if node and type(node[0]) is str else None
    if form is None:
        raise ValueError(f"it holds a value of no known kind: {reprlib.repr(node)}")
    if not form.fits(node[1:]):
        raise ValueError(f"it holds a malformed {node[0]}: {reprlib.repr(node)}")
    if node[0] == "tensor" and node[1] not in tensors:
        raise ValueError(f"it lacks the tensor {node[1]!r}")


@dataclass(frozen=True)
class Form:
    """The fields that follow a tag."""

    fields: tuple[Rule, ...] = ()
    rest: Rule | None = None  # for the list of any further fields
    version: int = 1  # of the format that brought the tag

    def fits(self, fields: list[Any]) -> bool:
        count = len(self.fields)
        if len(fields) < count or not all(rule(field) for rule, field in zip(self.fields, fields, strict=False)):
            return False
        return bool(self.rest(fields[count:])) if self.rest else len(fields) == count


def _anything(_: Any) -> bool:
    return True


def _of(*kinds: type | str) -> Rule:
    """A JSON type or a tag. A program may register even a built-in type, so "custom" can stand for any tag."""
    allowed = {*kinds, "custom"} if any(type(kind) is str for kind in kinds) else set(kinds)
    return lambda node: (tag_of(node) or type(node)) in allowed


def _among(names: Container[str]) -> Rule:
    return lambda node: type(node) is str and node in names


def _matching(pattern: str) -> Rule:
    compiled = re.compile(pattern)
    return lambda node: type(node) is str and compiled.fullmatch(node)


def _optional(rule: Rule) -> Rule:
    return lambda node: node is None or rule(node)


def _each(rule: Rule) -> Rule:
    return lambda nodes: all(map(rule, nodes))


def _tagged(tag: str, rule: Rule) -> Rule:
    return lambda node: tag_of(node) == tag and all(map(rule, node[1:]))


def _by_name(rule: Rule) -> Rule:
    return lambda node: type(node) is dict and all(map(rule, node.values()))


def _record(**rules: Rule) -> Rule:
    """An object with at least these fields."""
    return lambda node: type(node) is dict and all(name in node and rule(node[name]) for name, rule in rules.items())


def _count(node: Any) -> bool:
    return type(node) is int and 0 <= node < 2**63


def _hashable(node: Any) -> bool:
    parts = [node]
    while parts:
        part = parts.pop()
        if type(part) is dict or tag_of(part) in _UNHASHABLE:
            return False
        if tag_of(part) == "tuple":
            parts += part[1:]
    return True


def _pairs(fields: list[Any]) -> bool:
    return len(fields) % 2 == 0 and all(map(_hashable, fields[::2]))


def _tensor_options(fields: list[Any]) -> bool:
    if not fields:
        return True
    options = fields[0]
    return len(fields) == 1 and type(options) is dict and bool(_optional(_counts)(options.get("strides")))


def _bytes(node: Any) -> bool:
    return tag_of(node) == "tensor" or (bool(_base64(node)) and len(node) % 4 == 0)


def _parameter_entry(node: Any) -> bool:
    """Its position, its group's label and its dimensions."""
    return tag_of(node) == "tuple" and Form((_count, _text), _each(_count)).fits(node[1:])


def _outer(node: Any) -> bool:
    """What a tensor subclass says of itself."""
    if not _record(name=_text, dtype=_among(ITEM_SIZES), shape=_counts, strides=_counts)(node):
        return False
    return "sizes" not in node or bool(_record(offsets=_counts, sizes=_counts)(node))


def _optimizer(node: Any) -> bool:
    if not _optimizer_fields(node):
        return False
    labelled = all(re.match("[0-9]{1,9}:", label) for label in node["groups"])
    return labelled and all(entry[2] in node["groups"] for entry in node["params"].values())


_text, _flag = _of(str), _of(bool)
_base64 = _matching("[A-Za-z0-9+/]*={0,2}")
_mapping, _real = _of(dict, "dict"), _of(float, "float")
_counts = _tagged("tuple", _count)
_stored = _tagged("tensor", _anything)
_any_tensor = _of("tensor", "meta", "sparse", "quantized", "nested", "mkldnn", "parameter", "variable", "subclass")
_numpy_dtype = _of(str, "list")
_module = _record(state=_mapping, metadata=_mapping, ddp=_by_name(_tagged("list", _text)))
_optimizer_fields = _record(
    **{"class": _text},
    groups=_by_name(_mapping),
    params=_by_name(_parameter_entry),
    state=_mapping,
    other_state=_mapping,
)

FORMS: dict[str, Form] = {
    "tensor": Form((_text,), _tensor_options),
    **dict.fromkeys(("list", "tuple"), Form(rest=_anything)),
    **dict.fromkeys(("set", "frozenset"), Form(rest=_each(_hashable))),
    "Size": Form(rest=_each(_of(int))),
    "dict": Form(rest=_pairs),
    **dict.fromkeys(("OrderedDict", "Counter"), Form((_mapping, _anything))),
    "defaultdict": Form((_mapping, _optional(_among(_FACTORIES)))),
    "deque": Form((_of("list"), _optional(_count))),
    **dict.fromkeys(("Namespace", "SimpleNamespace"), Form((_mapping,))),
    "int": Form((_matching("-?0x[0-9a-f]+"),)),
    "float": Form((_among({"nan", "inf", "-inf"}),)),
    "complex": Form((_real, _real)),
    **dict.fromkeys(("bytes", "bytearray"), Form((_bytes,))),
    **dict.fromkeys(("PosixPath", "PurePosixPath", "PureWindowsPath"), Form((_text,))),
    **{tag: Form((_among(names),)) for tag, names in TORCH_NAMES.items()},
    "device": Form((_matching(r"\w+(:[0-9]+)?"),)),
    "ndarray": Form((_numpy_dtype, _counts, _flag, _stored)),
    "scalar": Form((_numpy_dtype, _of("bytes"))),
    **dict.fromkeys(("parameter", "variable"), Form((_any_tensor, _flag))),
    "lazy": Form(),
    "meta": Form((_among(ITEM_SIZES), _tagged("Size", _count))),
    "sparse": Form((_among(TORCH_NAMES["layout"]), _of("Size"), _flag, _any_tensor, _any_tensor), _each(_any_tensor)),
    "quantized": Form((_any_tensor, _of("dtype"), _of("Size")), lambda fields: len(fields) in (2, 3)),
    "nested": Form(rest=_each(_any_tensor)),
    "mkldnn": Form((_any_tensor,)),
    "custom": Form((_text, _anything)),
    **dict.fromkeys(("stateful", "per_rank"), Form((_anything,))),
    "inner": Form((_of("module", "optimizer", "stateful", "generator"),), version=2),
    "generator": Form((_text, _stored)),
    "module": Form((_module,)),
    "optimizer": Form((_optimizer,)),
    "object": Form((_text, _anything, _of(dict)), version=2),
    "subclass": Form((_text, _by_name(_any_tensor), _anything, _outer), version=2),
}


def version_for(text: str) -> int:
    """The lowest version of the format that can hold the trees in this compact JSON."""
    # Inside a string a quote is escaped, so these characters can only begin a node.
    newer = [form.version for tag, form in FORMS.items() if form.version > 1 and f'["{tag}",' in text]
    return max(newer, default=1)
