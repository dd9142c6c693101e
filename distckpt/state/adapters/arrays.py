"""Tensors, NumPy arrays and random number generators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from distckpt.format.trees import Node, tag_of
from distckpt.state.adapters.base import Adapter, nothing
from distckpt.state.decode import decode
from distckpt.state.encode import array_bytes
from distckpt.state.generators import RNG, Generator, as_generator
from distckpt.state.plan import Finish
from distckpt.state.subclasses import is_wrapper

if TYPE_CHECKING:
    from distckpt.state.binding import Binding
    from distckpt.state.capture import Walk

_BUILT_FROM_PARTS = ("sparse", "quantized", "nested", "mkldnn", "parameter", "variable")


class TensorAdapter(Adapter):
    kind = "tensor"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, torch.Tensor)

    def bind(self, binding: Binding, obj: torch.Tensor, node: Node, path: str, depth: int) -> Finish | None:
        plan, is_parameter = binding.plan, isinstance(obj, torch.nn.Parameter)
        # An item may be replaced, so it is filled only where that changes nothing else.
        if depth and not is_parameter and not plan.can_hold(obj, node):
            return None
        if plan.in_place(obj, node, path, lenient=not is_parameter, required=path == plan.entry):
            return nothing
        if tag_of(node) not in _BUILT_FROM_PARTS or is_wrapper(obj):  # `data` would not reach its inner tensors
            return None
        build = plan.targets.value(node)

        def finish() -> None:
            obj.data = build().detach()

        return finish


class ArrayAdapter(Adapter):
    kind = "array"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, np.ndarray)

    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) != "ndarray":
            return None
        plan, stored = binding.plan, node[4]
        dtype, shape = np.lib.format.descr_to_dtype(decode(node[1])), tuple(node[2][1:])
        if (dtype, shape) != (obj.dtype, obj.shape) or not obj.flags.writeable:
            if depth:
                return None
            here = f"{'' if obj.flags.writeable else 'read-only '}{obj.dtype} {obj.shape}"
            plan.problems.append(f"{path} is an array of {here} here and of {dtype} {shape} in the checkpoint")
            return nothing
        if not binding.takes(obj, node):
            return None
        memory = array_bytes(obj)
        if memory is not None and plan.targets.claim(memory, stored[1]) == stored[1]:
            plan.in_place(memory, stored, path, lenient=True, required=path == plan.entry)
            return nothing
        if memory is not None and depth:  # the memory is another value's
            return None
        build = plan.targets.value(node)
        return lambda: np.copyto(obj, build())


class GeneratorAdapter(Adapter):
    kind = "generator"

    def matches(self, obj: Any) -> bool:
        return as_generator(obj) is not None

    def subject(self, obj: Any) -> Any:
        return as_generator(obj)

    def encode(self, walk: Walk, obj: Generator, path: str, depth: int) -> Node:
        return obj.encode(walk, path)

    def bind(self, binding: Binding, obj: Generator, node: Node, path: str, depth: int) -> Finish | None:
        if tag_of(node) != "generator":
            return None
        plan = binding.plan
        if node[1] != obj.kind:
            plan.problems.append(f"{path} is a {obj.kind} generator here and a {node[1]} one in the checkpoint")
        manifest, name = plan.targets.manifest, node[2][1]
        saved_by = manifest.holders(name)
        # A new rank keeps its own, unless this is a generator that the ranks keep in step.
        shared = len(saved_by) > 1 and not manifest.differs(name) and not path.startswith(f"{RNG}/")
        if binding.rank not in saved_by and not shared:
            return nothing
        build = plan.targets.value(node, rank=binding.rank)
        return lambda: obj.set(build())
