"""Tell the user when a checkpoint overrides a setting that the program gave, and stay silent about progress.

An optimizer's groups hold both: `weight_decay` is a setting, while Prodigy's `k`, or an `lr` that the loop assigns, is
progress. So a checkpoint keeps the values that the moving ones started from, and only a start that has changed counts.
Schedulers and configs have no such record, and there the names decide.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdKeyDictionary

from distckpt.format.trees import Node, is_flat, tag_of
from distckpt.state.nodes import items_of
from distckpt.state.optimizers import OptimizerView, settings_of
from distckpt.state.wording import abridged

_TORCH_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "base_lrs", "lr_lambdas"}
_PROGRESS_NAME = re.compile(
    r"(.*_)?(last|cur|curr|current|best|counter|count|finished|done)(_.*)?|lrs?|rate|(global_)?(step|epoch|iter)(_num)?"
)
_CONFIG_KEY = re.compile(
    r"(.*[_.-])?(config|configs|configuration|cfg|conf|args|arguments|flags|options|opts|settings|hparams|hps"
    r"|hyper_?param(eter)?s)([_.-].*)?",
    re.IGNORECASE,
)
_CONFIG_CLASS = re.compile(r"[\w.:<>]*(Config|Configuration|Cfg|CfgNode|Args|Arguments|Options|Settings|Params)")
_BLANK = re.compile(r"None|False|True|-?[01](\.0)?|-?inf|''|\[\]|\(\)")  # what counters and records start from

_initial: Any = WeakIdKeyDictionary()  # optimizer -> for each group, its settings as text when first seen


def _overrides(what: str, changes: list[str]) -> list[str]:
    if not changes:
        return []
    return [f"{what}: the checkpoint overrides {abridged(changes)}. To change a setting, set it after resume()"]


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        return repr(value.item())
    return repr(value)


def _texts(group: Mapping[str, Any]) -> dict[str, str]:
    return {key: _text(value) for key, value in settings_of(group).items() if type(key) is str and _is_simple(value)}


def _is_simple(value: Any) -> bool:
    """Whether the value's text is short, and the same in every process."""
    if isinstance(value, torch.Tensor):
        return value.ndim == 0
    if type(value) in (list, tuple):
        return len(value) <= 16 and all(map(_is_simple, value))
    return is_flat([value])


def remember_initial(view: OptimizerView) -> None:
    if view.optimizer not in _initial:
        _initial[view.optimizer] = [_texts(group) for group in view.groups]


def _initial_of(view: OptimizerView, index: int) -> dict[str, str]:
    """The defaults stand in for a group that was not seen before training began."""
    groups = _initial.get(view.optimizer, ())
    if index < len(groups):
        return groups[index]  # type: ignore[no-any-return]
    return _texts({key: value for key, value in view.defaults.items() if not isinstance(value, torch.Tensor)})


def moved_settings(view: OptimizerView) -> list[dict[str, str]]:
    """For each group, the initial values of the settings that may have moved. Reads no tensor, so it never waits."""
    return [
        {
            key: text
            for key, text in _initial_of(view, index).items()
            if key in group and (isinstance(group[key], torch.Tensor) or repr(group[key]) != text)
        }
        for index, group in enumerate(view.groups)
    ]


def compare_groups(
    view: OptimizerView, saved: dict[str, Any], labels: Mapping[int, str], path: str
) -> Callable[[Mapping[int, dict[str, Any]]], list[str]]:
    """Note the live settings. The result gives the warnings, from the saved settings by live group."""
    remember_initial(view)
    before = [{key: _text(value) for key, value in settings_of(group).items()} for group in view.groups]
    records = saved["initial"] if type(saved.get("initial")) is dict else None

    def warnings(loaded: Mapping[int, dict[str, Any]]) -> list[str]:
        found = []
        for index, group in loaded.items():
            live, ours, changes = before[index], _initial_of(view, index), []
            moved = (records and items_of(records.get(labels[index]))) or {}
            for key in (key for key in group if key in live and key not in _scheduled(live, group)):
                text = _text(group[key])
                theirs = moved.get(key, text)
                if live[key] == text or ours.get(key, live[key]) == theirs:
                    continue
                if (records is None or key in moved) and key in view.defaults and not _is_argument(view.inner, key):
                    continue
                changes.append(f"{key}={live[key]} with {text}")
                ours[key] = str(theirs)  # so that the next restart with this setting is told too
            found += _overrides(f"{path} (group {index})", changes)
        return found

    return warnings


def _scheduled(live: Mapping[str, Any], saved: Mapping[str, Any]) -> set[str]:
    """Settings that a scheduler moves. It keeps the user's value under another key."""
    moved = {"lr"} if "initial_lr" in live and "initial_lr" in saved else set()
    return moved | ({"momentum", "betas"} if "max_momentum" in saved else set())


def _arguments(obj: object) -> list[inspect.Parameter]:
    constructors = (vars(base).get("__init__") for base in type(obj).__mro__)
    functions = [function for function in constructors if inspect.isfunction(function)]
    return [argument for function in functions for argument in inspect.signature(function).parameters.values()]


def _is_argument(obj: object, name: str) -> bool:
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in _arguments(obj))


def compare_schedule(obj: Any, current: Any, path: str) -> Callable[[Any], list[str]]:
    """Note the live settings of a scheduler, if `obj` is one. The result gives the warnings, from its saved state."""
    if isinstance(obj, LRScheduler) and type(obj).__module__.startswith("torch."):
        return lambda saved: _torch_schedule(path, current, saved)
    named = "schedul" in f"{type(obj).__name__} {path}".lower()
    drives_optimizer = hasattr(obj, "optimizer") and not isinstance(obj, dict)
    if not (named or drives_optimizer) or not isinstance(current, dict):
        return lambda saved: []
    arguments = {argument.name for argument in _arguments(obj)}
    live = {
        key: _text(value)
        for key, value in current.items()
        if type(key) is str and _is_simple(value) and key not in _TORCH_PROGRESS and not _PROGRESS_NAME.fullmatch(key)
        if key.lstrip("_") in arguments or (named and not key.startswith("_") and not _BLANK.fullmatch(_text(value)))
    }

    def warnings(saved: Any) -> list[str]:
        texts = {key: _text(saved[key]) for key in live if isinstance(saved, dict) and key in saved}
        return _overrides(path, [f"{key}={live[key]} with {text}" for key, text in texts.items() if text != live[key]])

    return warnings


def _torch_schedule(what: str, live: Any, saved: Any) -> list[str]:
    """From the states of a live scheduler and a saved one, either of which may hold others."""
    if not isinstance(live, dict) or not isinstance(saved, dict):
        return []
    keys = [key for key in saved if key in live and key not in _TORCH_PROGRESS]
    keys = [key for key in keys if not key.startswith("_") or key == "_milestones"]
    changes = [f"{key}={live[key]!r} with {saved[key]!r}" for key in keys if repr(live[key]) != repr(saved[key])]
    found = _overrides(what, changes)
    for index, pair in enumerate(zip(live.get("_schedulers", ()), saved.get("_schedulers", ()), strict=False)):
        found += _torch_schedule(f"{what} (part {index})", *pair)
    return found


def compare_configs(live: Node, saved: Node, path: str) -> list[str]:
    """The warnings for the configs in an entry, from its present tree and its saved one."""
    if _is_config(live, path.rpartition("/")[2]):
        return _overrides(path, [change.lstrip(".") for change in _differences(live, saved, "")])
    ours, theirs = _fields(live), _fields(saved)
    nested = [key for key in ours if key in theirs and type(ours[key]) in (dict, list)]
    return [warning for key in nested for warning in compare_configs(ours[key], theirs[key], f"{path}/{key}")]


def _is_config(node: Node, key: str) -> bool:
    if _CONFIG_KEY.fullmatch(key) or tag_of(node) == "Namespace":
        return True
    names = [field for field in node[1:3] if type(field) is str] if tag_of(node) and _fields(node) else []
    return any(_CONFIG_CLASS.fullmatch(name) for name in names)


def _fields(node: Node) -> dict[Any, Node]:
    """The items of a saved dict, or the attributes of a saved object of any kind."""
    if (items := items_of(node)) is not None:
        return items
    if tag_of(node) in (None, "tensor", "list", "tuple", "set", "frozenset", "module", "optimizer"):
        return {}
    return next(filter(None, map(_fields, node[1:])), {})


def _differences(live: Node, saved: Node, name: str) -> Iterator[str]:
    ours, theirs = _fields(live), _fields(saved)
    if ours and theirs:
        for key in (key for key in ours if key in theirs):
            yield from _differences(ours[key], theirs[key], f"{name}.{key}")
    elif name and live != saved and tag_of(live) != "tensor" and tag_of(saved) not in ("module", "optimizer"):
        yield f"{name}={_shown(live)} with {_shown(saved)}"


def _shown(node: Node) -> str:
    if tag_of(node) in ("list", "tuple"):
        return f"[{', '.join(map(_shown, node[1:17]))}]"
    return f"{_shown(node[-1]) if tag_of(node) and len(node) > 1 else repr(node):.80}"
