"""Fit saved modules and optimizers to live ones. Each function only looks, and returns the step that changes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from distckpt.errors import StateMismatchError
from distckpt.format.manifest import TensorRecord
from distckpt.state.decode import decode, nodes_in, options_of, tag_of
from distckpt.state.encode import Node
from distckpt.state.frozen import Share, shares
from distckpt.state.modules import ModuleView
from distckpt.state.optimizers import MEMBERSHIP, OptimizerView, shape_of
from distckpt.state.targets import Targets, Template
from distckpt.state.tensors import DTYPE_NAMES, is_dtensor
from distckpt.state.wrappers import Trainable

Finish = Callable[[], Any]
_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs", "lr_lambdas"}


@dataclass
class Fit:
    """What one rank finds when it lays a checkpoint over its state."""

    targets: Targets
    resuming: bool  # rather than loading another run
    problems: list[str] = field(default_factory=list)
    unclaimed: dict[str, list[str]] = field(default_factory=dict)  # by path; a problem if no rank claims them
    frozen: list[Share] = field(default_factory=list)
    notes: list[tuple[int, str]] = field(default_factory=list)  # logged, at these levels, if the load goes ahead

    def in_place(self, live: Any, node: Node, path: str, *, lenient: bool = False) -> bool:
        """Arrange to read a saved tensor straight into `live`. If their shapes differ, that is a problem."""
        name = dense_name(node)
        if name is None or not is_dense_tensor(live):
            return False
        record = self.targets.record(name)
        if live.is_meta:
            self.problems.append(f"{path} is on the meta device: give it memory first, with to_empty()")
        elif record.shape != live.shape:
            self.problems.append(f"{path} has the shape {tuple(live.shape)} here and {record.shape} in the checkpoint")
        elif self.targets.rank is None and not lenient and self.targets.manifest.differs(name):
            self.problems.append(f"{path} differed between the ranks that saved it, so it needs as many ranks")
        elif (other := self.targets.claim(live, name, views=True)) != name:
            if self.targets.manifest.held_together(name, other):
                self.problems.append(f"{path} is tied to {other} here, but not in the checkpoint")
        else:
            if record.dtype != DTYPE_NAMES[live.dtype]:
                entry = path.partition("/")[0]
                self.notes.append((logging.WARNING, f"{entry}: converting {record.dtype} to {DTYPE_NAMES[live.dtype]}"))
            self.targets.into(name, live)
        return True


def dense_name(node: Node) -> str | None:
    """The stored tensor that a node is, if it is simply one."""
    node = node[1] if tag_of(node) in ("parameter", "variable") else node
    return node[1] if tag_of(node) == "tensor" else None


def is_dense_tensor(value: Any) -> bool:
    plain = type(value) is torch.Tensor or type(value) is torch.nn.Parameter or is_dtensor(value)
    return plain and value.layout is torch.strided and value.dtype in DTYPE_NAMES and not value.is_nested


def fit_module(fit: Fit, module: object, view: ModuleView, saved: dict[str, Any], path: str) -> Finish:
    nodes, metadata = saved["state"], decode(saved["metadata"])
    migrating = view.migrating(metadata)
    ignored = {prefix + name for prefix, names in saved["ddp"].items() for name in names[1:]}
    synchronised = tuple(saved["ddp"])
    direct: dict[str, Any] = {}
    built: dict[str, Finish] = {}
    unclaimed = fit.unclaimed.setdefault(path, [])
    for name, node in nodes.items():
        live = view.state.get(name)
        if name not in view.state:
            parent = name[: name.rfind(".") + 1]
            if view.names_itself(name) and (parent in view.modules or name.startswith(migrating)):
                built[name] = fit.targets.value(node)
            else:
                unclaimed.append(name)
            continue
        if tag_of(node) == "lazy":
            if not torch.nn.parameter.is_lazy(view.state[name]):
                fit.problems.append(f"{path}/{name} has values here, but was still uninitialised in the checkpoint")
            continue
        lenient = name not in view.parameters or (name.startswith(synchronised) and name not in ignored)
        resized = name.startswith(migrating) or view.sizes_itself(name)
        if not resized and fit.in_place(live, node, f"{path}/{name}", lenient=lenient):
            direct[name] = live
        else:
            built[name] = fit.targets.value(node, lambda *_, live=live: live if is_dtensor(live) else None)

    absent = [name for name in view.state if name not in nodes]
    fingerprints = fit.targets.manifest.frozen
    left_out = {name for name in absent if f"{path}/{name}" in fingerprints and name in view.parameters}
    fit.frozen += shares(module, view, left_out, path)
    unclaimed += [n for key in fingerprints if key != (n := key.removeprefix(f"{path}/")) and n not in view.state]
    fit.problems += [
        f"{path}/{name} is not in the checkpoint"
        for name in absent
        if name not in left_out and not view.names_itself(name)
    ]

    def finish() -> None:
        state = {
            name: direct[name] if name in direct else built[name]() for name in nodes if name in direct or name in built
        }
        missing, unexpected = view.load(state, metadata)
        missing = [name for name in missing if name not in left_out and tag_of(nodes.get(name)) != "lazy"]
        if missing or unexpected:
            raise StateMismatchError(
                f"{path} lacks {missing or 'nothing'} and has no use for {unexpected or 'nothing'}"
            )
        if isinstance(module, Trainable) and fit.resuming:
            module.saved.update(nodes)

    return finish


def fit_optimizer(fit: Fit, view: OptimizerView, saved: dict[str, Any], path: str) -> Finish:
    params, keys = saved["params"], _saved_keys(view, saved["params"])
    groups: dict[int, str] = {}  # live -> saved
    state: dict[torch.Tensor, Finish] = {}
    for name, (group, parameter) in view.parameters.items():
        key = keys[name]
        if key not in params:
            fit.problems.append(f"{path} has the parameter {name}, which the saved optimizer did not have")
            continue
        _, _, saved_group, *shape = params[key]
        first = groups.setdefault(group, str(saved_group))
        if first != str(saved_group) and saved["groups"][first] != saved["groups"][str(saved_group)]:
            fit.problems.append(f"{path} has {name} in a group with other parameters than it had in the checkpoint")
        elif shape != list(shape_of(parameter)) and not torch.nn.parameter.is_lazy(parameter):
            fit.problems.append(
                f"{path}/{name} has the shape {shape_of(parameter)} here and {tuple(shape)} in the checkpoint"
            )
        elif key in saved["state"] and view.owns(parameter):
            state[parameter] = _fit_state(fit, view, parameter, saved["state"][key], saved["groups"][groups[group]])
    used = set(keys.values())
    fit.unclaimed[path] = [key for key in params if key not in used]

    live_groups = view.optimizer.param_groups
    for label in saved["groups"]:  # a group with no parameters goes by its position
        if (index := int(label.partition(":")[0])) < len(live_groups):
            groups.setdefault(index, label)
    ours, theirs = type(view.inner).__name__, saved["class"]
    lacking = any(view.inner.defaults.keys() - saved["groups"][key].keys() for key in groups.values())
    if ours != theirs and (lacking or {ours, theirs} <= vars(torch.optim).keys()):  # else it may just be renamed
        fit.problems.append(f"{path} is a {ours} here and a {theirs} in the checkpoint")
    settings = {index: fit.targets.value(saved["groups"][key]) for index, key in groups.items()}
    other = fit.targets.value(saved["other_state"])

    def finish() -> None:
        values = {index: build() for index, build in settings.items()}
        for index, group in values.items():
            note_overrides(
                fit, f"{path} (group {index})", live_groups[index], group, _scheduled(live_groups[index], group)
            )
        view.install(values, {parameter: build() for parameter, build in state.items()} | other())

    return finish


def _saved_keys(view: OptimizerView, params: dict[str, Any]) -> dict[str, str]:
    """By name; by position if either side was saved or built without its module."""
    nameless = any(all(key.startswith("#") for key in side) for side in (view.parameters, params))
    if nameless and len(params) == len(view.parameters):
        return dict(zip(view.parameters, sorted(params, key=lambda key: params[key][1]), strict=True))
    return {name: name for name in view.parameters}


def _fit_state(fit: Fit, view: OptimizerView, parameter: torch.Tensor, node: Node, group: dict[str, Any]) -> Finish:
    current = view.inner.state.get(parameter)
    if type(node) is dict and type(current) is dict:  # a rollback in mid-run needs no second copy of the state
        for key, live in current.items():
            name = dense_name(node.get(key))
            if name and is_dense_tensor(live) and live.is_contiguous() and len(node[key]) == 2:
                record = fit.targets.record(name)
                same = (record.shape, record.dtype) == (live.shape, DTYPE_NAMES[live.dtype])
                if same and fit.targets.claim(live, name) == name:
                    fit.targets.into(name, live)
    on_device = bool(group.get("fused") or group.get("capturable"))
    plain = parameter.is_cpu and not is_dtensor(parameter)
    return fit.targets.value(node, None if plain else _beside(parameter, node, on_device))


def _beside(parameter: torch.Tensor, state: Node, on_device: bool) -> Template:
    """State goes where its parameter is. Scalars stay on the CPU if that is where the optimizer keeps them."""
    step = state.get("step") if type(state) is dict else None
    was_sharded = is_dtensor(parameter) and any("dtensor" in options_of(node) for node in nodes_in(state))

    def template(node: Node, record: TensorRecord) -> torch.Tensor | None:
        options = options_of(node)
        # Factored statistics of a matrix follow it too, but a counter of one element does not follow a vector.
        alike = record.shape == parameter.shape or len(record.shape) == parameter.ndim > 1
        if "dtensor" in options or (alike and node is not step and not was_sharded):
            return parameter
        wanted = on_device or "device" in options or record.shape
        return torch.empty(0, device=parameter.device) if wanted else None

    return template


def _scheduled(live: dict[str, Any], saved: dict[str, Any]) -> set[str]:
    """Settings that a scheduler moves, so that a difference is no sign that the user configured one."""
    moved = {"lr"} if "initial_lr" in live and "initial_lr" in saved else set()
    return moved | ({"momentum", "betas"} if "max_momentum" in saved else set()) | set(MEMBERSHIP)


def note_schedule(fit: Fit, what: str, live: dict[str, Any], saved: dict[str, Any]) -> None:
    """From the states of a live scheduler and a saved one, either of which may hold others."""
    private = {key for key in saved if key.startswith("_") and key != "_milestones"}
    note_overrides(fit, what, live, saved, _PROGRESS | private)
    for index, pair in enumerate(zip(live.get("_schedulers", ()), saved.get("_schedulers", ()), strict=False)):
        note_schedule(fit, f"{what} (part {index})", *pair)


def note_overrides(fit: Fit, what: str, live: dict[str, Any], saved: dict[str, Any], moving: set[str]) -> None:
    changes = [
        f"{key}={live[key]!r} with {value!r}"
        for key, value in saved.items()
        if key in live and key not in moving and repr(live[key]) != repr(value)
    ]
    if changes:
        message = f"{what}: the checkpoint overrides {', '.join(changes)}. To change a setting, set it after resume()"
        fit.notes.append((logging.WARNING, message))
