"""Notice when a script sets an environment variable that torch, imported in the fork server, has already read."""

import builtins
import logging
import os
import sys
from typing import Any, NoReturn

from distckpt.launcher import messages

log = logging.getLogger("distckpt")

# Beginnings of names, by the module whose import reads them. Too many only cost time.
_READ_ON_IMPORT = {
    "torch": (
        *("TORCH", "PYTORCH_", "ATEN_", "KINETO_"),
        *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "NUMPY_"),
    ),
    "torch._dynamo": ("TORCHDYNAMO_", "TORCHINDUCTOR_", "TORCH_COMPILE_", "AOT_INDUCTOR_"),
}
_READ_ON_USE = (
    *("TORCH_NCCL_", "TORCHELASTIC_", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "TORCH_CUDA_ARCH_LIST"),
    *("TORCHINDUCTOR_CACHE_DIR", "PYTORCH_NVML_BASED_CUDA_CHECK"),
)


class VariableGuard:
    """Watches a forked rank's imports and environment until the script has asked for all that was preloaded.

    `os.environ["OMP_NUM_THREADS"] = "4"` above `import torch` would have no effect in a fork. So the rank then becomes
    a new Python, which runs the script from its first line.
    """

    def __init__(self, command: list[str]) -> None:
        self._command, self._environment, self._folder = command, dict(os.environ), os.getcwd()
        self._pid = os.getpid()
        self._not_imported = set(_READ_ON_IMPORT)
        self._import, self._putenv, self._unsetenv = builtins.__import__, os.putenv, os.unsetenv
        self._replacements = [
            (builtins, "__import__", self._import, self._on_import),
            (os, "putenv", self._putenv, self._on_putenv),  # `os.environ` calls these two
            (os, "unsetenv", self._unsetenv, self._on_unsetenv),
        ]

    def install(self) -> None:
        for module, name, _, ours in self._replacements:
            setattr(module, name, ours)

    def _uninstall(self) -> None:
        for module, name, original, ours in self._replacements:
            if getattr(module, name) is ours:  # one that the script has set since stays
                setattr(module, name, original)

    def _on_import(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self._not_imported = {module for module in self._not_imported if not f"{name}.".startswith(f"{module}.")}
        if not self._not_imported:
            self._uninstall()
        return self._import(name, *arguments, **keywords)

    def _on_putenv(self, name: str | bytes, value: str | bytes) -> None:
        self._putenv(name, value)
        self._check(os.fsdecode(name), os.fsdecode(value))

    def _on_unsetenv(self, name: str | bytes) -> None:
        self._unsetenv(name)
        self._check(os.fsdecode(name), None)

    def _check(self, name: str, value: str | None) -> None:
        if os.getpid() != self._pid or value == self._environment.get(name) or name.startswith(_READ_ON_USE):
            return
        if not any(name.startswith(_READ_ON_IMPORT[module]) for module in self._not_imported):
            return
        advice = "set it in the launcher's environment instead"
        if sys.modules["torch.distributed"].is_initialized():  # too late: the other ranks count on this process
            log.warning("The script sets %s, which torch may have read already in the fork server: %s.", name, advice)
        else:
            self._start_again(f"the script sets {name}, which torch reads when it is imported ({advice})")

    def _start_again(self, reason: str) -> NoReturn:
        messages.report_unsafe_fork(reason)
        os.chdir(self._folder)
        os.execve(self._command[0], self._command, self._environment)
