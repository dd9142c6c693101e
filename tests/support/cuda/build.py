"""Compile the stand-in, once for each version of its source and of torch."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "g++")


def obstacle():
    """Why the stand-in cannot be used here, or None."""
    if torch.backends.cuda.is_built():
        return "the CUDA stand-in needs a CPU-only build of torch"
    if torch.__version__ < "2.13":
        return "the CUDA stand-in needs the headers of torch 2.13 or later"
    if not shutil.which(COMPILER):
        return f"the CUDA stand-in needs a C++ compiler, and {COMPILER} was not found"
    return None


def library():
    """The path of the compiled library. Of several processes that ask at once, one compiles and the others wait."""
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
    sources = [path.read_text() for path in sorted([*SOURCE.glob("*.h"), *SOURCE.glob("*.cpp")])]
    key = hashlib.sha256(repr([sources, flags, torch.__version__, torch.version.git_version]).encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distckpt-tests"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"cuda-stand-in-{key[:16]}.so"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".part")
            subprocess.run([COMPILER, SOURCE / "library.cpp", *flags, "-o", partial], check=True)
            partial.rename(path)
    return path
