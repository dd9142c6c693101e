"""Tensors, NumPy arrays and random number generators."""

from typing import Any

import numpy as np
import torch

from distckpt.format.nodes import ArrayNode, GeneratorNode, Node, integers_of, tag_of, tensor_name
from distckpt.state.adapters.base import Adapter
from distckpt.state.binding import Binding
from distckpt.state.plan import Finish, nothing
from distckpt.state.walk import Walk
from distckpt.tensors.holdings import lists_its_pieces
from distckpt.tensors.subclasses import is_wrapper
from distckpt.values.decode import decode
from distckpt.values.encode import array_bytes
from distckpt.values.generators import RNG, Generator, as_generator

_BUILT_FROM_PARTS = ("sparse", "quantized", "nested", "mkldnn", "parameter", "variable")


class TensorAdapter(Adapter):
    kind = "tensor"

    def matches(self, obj: Any) -> bool:
        return isinstance(obj, torch.Tensor)

    def bind(self, binding: Binding, obj: torch.Tensor, node: Node, path: str, depth: int) -> Finish | None:
        plan, is_parameter = binding.plan, isinstance(obj, torch.nn.Parameter)
        # An item may be replaced, so it is filled only where that changes nothing else.
        if depth and not is_parameter and not lists_its_pieces(obj) and not plan.can_hold(obj, node):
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
        if (saved := ArrayNode.of(node)) is None:
            return None
        plan, stored = binding.plan, tensor_name(saved.data)
        dtype, shape = np.lib.format.descr_to_dtype(decode(saved.dtype)), integers_of(saved.shape)
        if (dtype, shape) != (obj.dtype, obj.shape) or not obj.flags.writeable:
            if depth:
                return None
            here = f"{'' if obj.flags.writeable else 'read-only '}{obj.dtype} {obj.shape}"
            plan.problems.append(f"{path} is an array of {here} here and of {dtype} {shape} in the checkpoint")
            return nothing
        if not binding.takes(obj, node):
            return None
        memory = array_bytes(obj)
        if memory is not None and plan.targets.claim(memory, stored) == stored:
            plan.in_place(memory, saved.data, path, lenient=True, required=path == plan.entry)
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
        if (saved := GeneratorNode.of(node)) is None:
            return None
        plan = binding.plan
        if saved.kind != obj.kind:
            plan.problems.append(f"{path} is a {obj.kind} generator here and a {saved.kind} one in the checkpoint")
        manifest, name = plan.targets.manifest, tensor_name(saved.state)
        saved_by = manifest.holders(name)
        # A new rank keeps its own, unless this is a generator that the ranks keep in step.
        shared = len(saved_by) > 1 and not manifest.differs(name) and not path.startswith(f"{RNG}/")
        if binding.rank not in saved_by and not shared:
            return nothing
        build = plan.targets.value(node, rank=binding.rank)
        return lambda: obj.set(build())
