"""The entries that stand for an engine."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from distckpt import UnsupportedValueError
from distckpt.extend import FlatModel, OptionalState
from distckpt.integrations.deepspeed import internals


def state_of(engine: Any) -> dict[str, Any]:
    """The entries for an engine from `deepspeed.initialize`. Add your own with `|`.

    "model" has the master weights and "optimizer" their state, both stored as those of a plain module and optimizer
    are. "scheduler" is the engine's, and "engine" has its counters and its loss scale. An engine without an optimizer
    or a scheduler has no such entry.
    """
    if not isinstance(engine, internals.Engine):
        raise UnsupportedValueError(
            f"state_of takes the engine that deepspeed.initialize returns first, not a {type(engine).__name__}"
        )
    if feature := internals.unsupported_feature(engine):
        raise UnsupportedValueError(f"DeepSpeed's {feature} is not supported: use the engine's own save_checkpoint")
    store = internals.weight_store(engine)
    state = {
        "model": EngineModel(store),
        "optimizer": store.optimizer,
        "scheduler": engine.lr_scheduler,
        "engine": EngineProgress(engine) if store.optimizer else None,
    }
    return {name: entry for name, entry in state.items() if entry is not None}


class EngineModel(FlatModel):
    """The engine's module, with the master weights in the place of those that it computes with."""

    def __init__(self, store: internals.WeightStore) -> None:
        self.module = store.engine.module
        self._store = store

    def state_dict(self) -> dict[str, Any]:
        if internals.has_offloaded_states(self._store.engine):
            raise UnsupportedValueError("the engine's state is offloaded: call engine.reload_states() first")
        state, masters = self.module.state_dict(keep_vars=True), self._store.masters()
        shown = {value for value in state.values() if isinstance(value, nn.Parameter)}
        if hidden := [each for each in masters if each.requires_grad and each not in shown]:
            names = {each: name for name, each in self.module.named_parameters()}
            raise UnsupportedValueError(
                f"DeepSpeed trains {names.get(hidden[0], 'a parameter')}, which is not among those that "
                f"{type(self.module).__name__}.state_dict(keep_vars=True) returns, so it cannot be saved"
            )
        state.update({name: masters.get(each, each) for name, each in state.items() if isinstance(each, nn.Parameter)})
        return state

    def load_state_dict(self, rest: dict[str, Any]) -> None:
        self._store.drop_gradients()
        self.module.load_state_dict(rest, strict=False)
        self._store.refresh_weights()

    def is_accumulating(self) -> bool:
        return self._store.has_gradients()


class EngineProgress(OptionalState):
    """The counters and the loss scale. A job without DeepSpeed has not saved any."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self._engine, name) for name in internals.COUNTERS}
        state["gradient_accumulation_steps"] = self._engine.gradient_accumulation_steps()
        state["loss_scaler"] = internals.dynamic_loss_scale(self._engine)
        if scaler := internals.autocast_scaler(self._engine):
            state["autocast_scaler"] = scaler.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        engine = self._engine
        for name in state.keys() & internals.COUNTERS:
            setattr(engine, name, state[name])
        # This count tells the engine when to step. It stays in line with the loop's, unless that rhythm has changed.
        if (length := engine.gradient_accumulation_steps()) != state.get("gradient_accumulation_steps"):
            engine.micro_steps -= engine.micro_steps % length
        internals.set_dynamic_loss_scale(engine, state.get("loss_scaler", {}))
        if (scaler := internals.autocast_scaler(engine)) and state.get("autocast_scaler"):
            scaler.load_state_dict(state["autocast_scaler"])
