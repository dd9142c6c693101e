"""In a rank: tell the launcher what the script imports, and which variables it has set by then.

A library reads its variables once, when it is imported. So the fork server can stand in for the script's own imports
only if it makes them with the same variables. It learns those from the first attempt, whose ranks are not forked.
"""

import copy
import ctypes
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType

from distckpt.launcher import messages

Variables = dict[str, str | None]  # None for one that was removed

# The slow imports that follow torch's. torch makes the first with the first optimizer, and the second to compile.
_AFTER_TORCH = ("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.fsdp", "distckpt.manager")
_NEED_TORCH = ("torch", "functorch", "distckpt")  # to import one of these is to import torch
# No import reads these, and scripts often give each rank its own.
_READ_ON_USE = ("CUDA_VISIBLE_DEVICES", "NCCL_", "TORCH_NCCL_", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class ImportReporter:
    """A finder for `sys.meta_path` that finds nothing, and only reports."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._at_start = _environment()
        self._at_torch: dict[str, str] | None = None

    def find_spec(self, name: str, *_: object) -> None:
        if os.getpid() != self._pid:  # such as a DataLoader's worker
            return
        # Not at "torch" itself: libraries look for that without importing it, to learn whether it is installed.
        if name.startswith("torch.") and self._at_torch is None:
            self.report_torch()
        if name in _AFTER_TORCH:
            messages.report_import(name, _changes(self._at_torch, _environment()) if self._at_torch else {})

    def report_torch(self) -> Variables:
        """Returns what the script has set until now."""
        self._at_torch = _environment()
        changed = _changes(self._at_start, self._at_torch)
        messages.report_import("torch", changed)
        return changed


class Preloaded:
    """The fork server's torch, kept out of `sys.modules` until the script imports it. It is a finder and a loader."""

    def __init__(self, modules: Mapping[str, ModuleType], before_import: Callable[[], None]) -> None:
        """`modules` are all that the server has imported for the ranks, in their order."""
        self._order = list(modules)
        self._modules = {name: module for name, module in modules.items() if name.startswith(_NEED_TORCH)}
        self._before_import = before_import
        self._pid = os.getpid()

    def hide(self) -> None:
        for name in self._modules:
            del sys.modules[name]
        sys.meta_path.insert(0, self)

    def reveal(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            sys.modules.update(self._modules)
            # The keys of torch.compile's cache hold pickles that name the first module with an attribute `torch`.
            for name in filter(sys.modules.__contains__, self._order):
                sys.modules[name] = sys.modules.pop(name)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """This alone is no import: libraries call it to learn whether torch is installed."""
        spec = copy.copy(self._modules[name].__spec__) if name in self._modules else None
        if spec:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes an empty one. After `exec_module` it takes whatever is in `sys.modules` instead."""

    def exec_module(self, module: ModuleType) -> None:
        if os.getpid() == self._pid:
            self._before_import()
        self.reveal()


def _environment() -> dict[str, str]:
    """As C code sees it. `os.environ` lacks what `os.putenv` has set."""
    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    texts = map(os.fsdecode, itertools.takewhile(bool, (entries[index] for index in itertools.count())))
    return {name: value for name, _, value in (text.partition("=") for text in texts)}


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> Variables:
    names = (name for name in {*before, *after} if not name.startswith(_READ_ON_USE))
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}
