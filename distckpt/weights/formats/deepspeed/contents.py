"""The files of all ranks as one dict, which is what a script without DeepSpeed would have given to `torch.save`."""

import copy
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from distckpt.errors import CheckpointError, CorruptCheckpointError
from distckpt.tensors.lazy import LazyTensor
from distckpt.weights import names
from distckpt.weights.formats.blobs import parsing
from distckpt.weights.formats.deepspeed.folder import MODEL_SUFFIX, OPTIMIZER_SUFFIX, is_zero3
from distckpt.weights.formats.deepspeed.optimizers import State, Unwrapped, from_zero
from distckpt.weights.formats.deepspeed.partitions import cut_one_by_one
from distckpt.weights.formats.deepspeed.unnamed import from_mixed_precision
from distckpt.weights.formats.files import Files, read_files
from distckpt.weights.formats.opaque import Opaque
from distckpt.wording import abridged

log = logging.getLogger("distckpt")

_LAYOUT = ("buffer_names", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "shared_params")
_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def read_deepspeed_files(files: Files, label: str) -> dict[str, Any]:
    """The first model file's dict, which includes the `client_state`, with `module` and `optimizer` made whole.

    `engine` has the counters and the loss scale, as `state_of(engine)` names them.
    """
    main = next(iter(files))
    if absent := [name for name, path in files.items() if not path.is_file()]:
        only_weights = "" if is_zero3(main) else f" To take only the model's own weights, name the file {main}."
        raise CorruptCheckpointError(f"{label} lacks {abridged(absent)}. Copy the files of every rank.{only_weights}")

    def read_all(suffix: str) -> list[Any]:
        return [read_files({name: path})[1] for name, path in files.items() if name.endswith(suffix)]

    with parsing(label):
        models = read_all(MODEL_SUFFIX)
        ranks = [each["optimizer_state_dict"] for each in read_all(OPTIMIZER_SUFFIX)]
        saved = models[0]
        optimizer = ranks[0] if ranks else saved.get("optimizer") or {}
        if ranks:
            unwrapped = from_zero(ranks, saved["param_shapes"], label, is_zero3=is_zero3(main))
        elif optimizer.keys() & {"fp32_groups", "fp32_groups_flat"}:
            unwrapped = from_mixed_precision(optimizer, _parameters(saved), label)
        else:
            unwrapped = Unwrapped({}, optimizer or None)
        if is_zero3(main):
            module = _with_whole(saved, _frozen(models) | unwrapped.masters)
            _drop_placeholders(module, saved, label)
        else:
            module = _with_whole(saved, unwrapped.masters)
        engine = {key: saved[key] for key in _COUNTERS if key in saved} | {"loss_scaler": _loss_scale(optimizer)}
        rest = {key: value for key, value in saved.items() if key not in _LAYOUT}
        return {"engine": engine, **rest, "module": module, "optimizer": unwrapped.optimizer}


def refuse_placeholders(saved: Mapping[Any, Any], label: str) -> None:
    """For a file that was named by itself. Under ZeRO-3, a model file has empty tensors in place of the parameters."""
    if "ds_version" not in saved or not isinstance(saved.get("module"), Mapping):
        return
    with parsing(label):
        for shapes in (*(saved.get("param_shapes") or ()), saved.get("frozen_param_shapes") or {}):
            if any(all(shape) and _is_placeholder(saved["module"].get(name)) for name, shape in shapes.items()):
                raise CheckpointError(f"{label} is one file of a ZeRO-3 checkpoint, with no weights. Name its folder.")


def _parameters(saved: State) -> dict[str, LazyTensor]:
    """Each under the first of its names."""
    buffers = set(saved.get("buffer_names") or ())
    first: dict[LazyTensor, str] = {}
    for name, value in saved["module"].items():
        if isinstance(value, LazyTensor) and name not in buffers:
            first.setdefault(value, name)
    return {name: value for value, name in first.items()}


def _frozen(models: Sequence[State]) -> dict[str, LazyTensor]:
    return {
        name: cut_one_by_one([each["frozen_param_fragments"][name] for each in models], {name: shape})[name]
        for name, shape in (models[0].get("frozen_param_shapes") or {}).items()
    }


def _with_whole(saved: State, whole: Mapping[str, LazyTensor]) -> Any:
    """The module's state dict with these tensors, also under the names that are tied to theirs."""
    own, module = saved["module"], copy.copy(saved["module"])
    # These names are those of `named_parameters`, with the parts that a wrapper's `state_dict` may take out.
    found = {new: whole[old] for new, old in names.aligned(whole, own).items()}
    holders = Counter(id(own[name]) for name in found if name in own)
    by_identity = {
        id(own[name]): tensor for name, tensor in found.items() if name in own and holders[id(own[name])] == 1
    }
    module.update({name: by_identity[id(value)] for name, value in own.items() if id(value) in by_identity})
    module.update(found)
    for name, first in (saved.get("shared_params") or {}).items():
        if name in own and first in whole and all(whole[first].shape):  # it takes all empty parameters for tied
            module[name] = whole[first]
    return module


def _drop_placeholders(module: Any, saved: State, label: str) -> None:
    """ZeRO-3 loses a parameter that is neither frozen nor in the optimizer.

    The others that are left are second names of what `exclude_frozen_parameters` took out.
    """
    buffers = set(saved["buffer_names"])
    empty = [name for name, value in saved["module"].items() if module[name] is value and _is_placeholder(value)]
    lost = [name for name in empty if name not in buffers and not name.endswith("_extra_state")]
    for name in lost:
        del module[name]
    if lost and saved.get("frozen_param_shapes") is not None:
        log.warning("%s has no values for %s, which were neither frozen nor in the optimizer", label, abridged(lost))


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, LazyTensor) and value.shape == (0,)


def _loss_scale(optimizer: State) -> dict[str, Any]:
    """Empty unless the scale is dynamic. ZeRO pickles its scaler, and the other optimizers save the same fields."""
    if not optimizer.get("dynamic_loss_scale"):
        return {}
    scaler = optimizer.get("loss_scaler")
    fields = scaler.recorded().state if isinstance(scaler, Opaque) and scaler.recorded else optimizer
    return {key: fields[key] for key in _LOSS_SCALE if key in fields}
