"""Find the main file of a folder, and recognise a file's format by its content."""

import json
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from distckpt.errors import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.libraries import LIBRARIES
from distckpt.weights.formats import dcp
from distckpt.weights.formats.blobs import Blob, parsing
from distckpt.weights.formats.safetensors import is_safetensors, read_safetensors
from distckpt.weights.formats.torchfiles import read_pickled

Files = dict[str, Path]  # by name within their folder, the main file first
SINGLE = "."  # the name of a main file that the user named directly

# Among Hugging Face's names the order is that of `from_pretrained`, so that both load the same weights.
WEIGHTS_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
RUN_FILES = (".metadata", "last_checkpoint", "last.ckpt")
MAIN_FILES = (*WEIGHTS_FILES, *RUN_FILES)
_CONFIG_BESIDE = {weights: config for library in LIBRARIES for weights, config in library.config_files}
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
    b"<": "an HTML or XML page, probably a server's error or login page. Check the address and download it again",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
}


def files_in(folder: object, has: Callable[[str], bool], get: Callable[[str], Path]) -> Files:
    """The checkpoint in a folder. `has` says whether the folder has a file, and `get` where that is on this machine."""
    name = next(filter(has, MAIN_FILES), None)
    if name is None:
        raise CheckpointNotFoundError(
            f"{folder} holds no distckpt checkpoint and none of {', '.join(MAIN_FILES)}, latest. Name the file to load."
        )
    if name == "last_checkpoint":
        # mmengine writes an absolute path, which is wrong once the folder has moved.
        name = PurePosixPath(Blob.of_file(get(name)).read(4096).decode(errors="replace").strip()).name
        if not name or not has(name):
            raise CheckpointNotFoundError(f"{folder}: last_checkpoint names {name!r}, which is not there.")
    return files_beside(get(name), get, name) | config_beside(name, has, get)


def config_beside(name: str, has: Callable[[str], bool], get: Callable[[str], Path]) -> Files:
    """The config that says how the weights in the file `name` are meant, if their library has one."""
    config = _CONFIG_BESIDE.get(name)
    return {config: get(config)} if config and has(config) else {}


def split_configs(files: Files) -> tuple[Files, dict[str, Any]]:
    """The files of weights, and the contents of those from `config_beside`."""
    configs = {}
    for name in files.keys() & _CONFIG_BESIDE.values():
        with parsing(files[name]):
            configs[name] = json.loads(Blob.of_file(files[name]).read())
    return {name: path for name, path in files.items() if name not in configs}, configs


def files_beside(main: Path, get: Callable[[str], Path], name: str = SINGLE) -> Files:
    """A main file, and the others that it names."""
    with parsing(main):
        blob, names = Blob.of_file(main), []
        if _is_json(blob):
            names = sorted(set(_weight_map(blob).values()))
        elif b"torch.distributed.checkpoint.metadata" in blob.read(64):
            names = dcp.file_names(read_pickled(blob)[1])
        for other in names:
            if other.startswith("/") or other == SINGLE or ".." in other.split("/"):
                raise ValueError(f"it points outside its folder, to {other!r}")
    return {name: main} | {other: get(other) for other in names}


def read_files(files: Files) -> tuple[str, Any]:
    """The name of the format, and the contents with lazy tensors."""
    main = next(iter(files.values()))
    if absent := [name for name, path in files.items() if not path.is_file()]:
        raise CorruptCheckpointError(f"{main} needs {', '.join(absent[:10])} beside it. Copy the whole folder.")
    with parsing(main):
        blob, blobs = Blob.of_file(main), {name: Blob.of_file(path) for name, path in list(files.items())[1:]}
        if _is_json(blob):
            shards = {name: _read_single(files[name]) for name in blobs}
            tree = {name: shards[shard][1][name] for name, shard in _weight_map(blob).items()}
            return f"{next(iter(shards.values()))[0]}-index", tree
        kind, tree = _read_single(main)
        return (dcp.FORMAT, dcp.read_tree(tree, blobs)) if dcp.is_metadata(tree) else (kind, tree)


def refuse_impostors(head: bytes, label: str) -> None:
    """Name what people get instead of a checkpoint, given a file's first bytes."""
    if not head:
        raise CorruptCheckpointError(f"{label} is empty. Copy or download it again.")
    for start, what in _IMPOSTORS.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(start) and not is_safetensors(head):
            raise CorruptCheckpointError(f"{label} is not a checkpoint but {what}.")


def _is_json(blob: Blob) -> bool:
    head = blob.read(8)  # a safetensors file may start with a brace too, but the length of its header has zeros
    return head.lstrip().startswith(b"{") and b"\0" not in head


def _weight_map(blob: Blob) -> dict[str, str]:
    index: dict[str, dict[str, str]] = json.loads(blob.read())
    if not index.get("weight_map"):
        raise CheckpointError(f"{blob.label} is JSON, but not an index of weights. Name the weights or their folder.")
    return index["weight_map"]


def _read_single(path: Path) -> tuple[str, Any]:
    with parsing(path):
        blob = Blob.of_file(path)
        head = blob.read(512)
        refuse_impostors(head, blob.label)
        return ("safetensors", read_safetensors(path)) if is_safetensors(head) else read_pickled(blob)
