"""Commits and step folders, made by hand."""

from dataclasses import replace

from distckpt.format.manifest import Commit, ElementRun, Layout, Manifest, Shard, TensorRecord, dump_manifest
from distckpt.run.folder import step_folder


def commit(sequence, step=None, **changes):
    """The child of the commit before it."""
    parent, step = f"{sequence - 1:08x}" if sequence > 1 else None, 10 * sequence if step is None else step
    made = Commit(f"{sequence:08x}", "run", parent, sequence, (), step, 1e9, 2, 64, 2, {}, False, None, 0, 0.0)
    return replace(made, **changes)


def manifest(of=None):
    """Two tensors, each cut in two, with a shard for each half."""
    tensors = (TensorRecord("a", "float32", (4,), 0), TensorRecord("b", "int16", (2, 4), 0))
    shards = tuple(Shard("node", 16, 16, "0" * 16, (ElementRun(variant, 0, 0, 1, 4, 0),), None) for variant in (0, 1))
    return Manifest(of or commit(1), {"a": ["tensor", "a"]}, (), {}, (Layout(((0, 2),), ((0, 1),)),), tensors, shards)


def write_step(root, of):
    folder = root / step_folder(of.step)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(2):
        (folder / f"{of.id}-{number:05d}.safetensors").write_bytes(bytes(32))
    (folder / "manifest.json").write_bytes(dump_manifest(manifest(of)))
    return folder
