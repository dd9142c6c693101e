"""The questions that distckpt asks about another library's modules."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from distckpt.format.nodes import Node
from distckpt.libraries.folders import ModelFolder, SavedModel
from distckpt.tensors.lazy import LazyTensor


class ModelView(Protocol):
    """A module under names that are free of wrappers. A *path* is a submodule's name and a dot, or "" for the root."""

    module: nn.Module  # as the user gave it, wrappers included
    modules: dict[str, nn.Module]  # by path, parents before their children
    state: dict[str, Any]  # the state dict

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Tied ones under each of their names."""


@dataclass(frozen=True)
class Inside:
    """What a `ModelView` has of one of its models, by names that are relative to that model."""

    modules: Mapping[str, nn.Module]
    state: Mapping[str, Any]
    parameters: Mapping[str, nn.Parameter]  # where an engine has flattened them, not those that the modules hold


@dataclass(frozen=True)
class Translation:
    """How a library reads a file of weights into its model. What is neither in `origins` nor `made` is dropped."""

    origins: dict[str, str]  # for a name in the model, the name in the file
    made: dict[str, LazyTensor] = field(default_factory=dict)  # computed from several of the file's, or from a part
    excused: frozenset[str] = frozenset()  # names that may be missing or extra

    @staticmethod
    def unchanged(names: Collection[str]) -> "Translation":
        return Translation({name: name for name in names})


@dataclass(frozen=True)
class ModelDescription:
    """What a checkpoint keeps about a model so that it can be exported. Each library has a subclass, of JSON values."""

    problem: str | None = None  # why the model could not be described


class Library:
    """What distckpt knows of one library. Every answer has a default, so a subclass overrides only what it needs.

    A library is asked about a module only if that module, or one inside it, is of one of its `classes`. So the methods
    may import the library, but the file must not do so at its top.
    """

    name: ClassVar[str]  # stored in checkpoints
    classes: ClassVar[tuple[str, ...]]  # full names, such as "peft.peft_model.PeftModel"; subclasses count
    refusal: ClassVar[str] = ""  # why objects of its classes cannot be saved, if they cannot

    # What its modules accumulate and leave out of their `state_dict`.

    def running_state(self, view: ModelView) -> dict[str, Any]:
        return {}

    def load_running_state(self, view: ModelView, loaded: Mapping[str, Any]) -> None:
        """Names may be lacking, and those of other libraries may be among them."""

    # Quantized layers, whose `state_dict` has scales that their `load_state_dict` does not take.

    def is_quantized(self, layer: nn.Module) -> bool:
        return False

    def scales(self, view: ModelView) -> dict[str, str]:
        """The names of all scales, each with the name of its weight."""
        return {}

    def varies_in_size(self, scale: str) -> bool:
        """Whether the saved scale of this name may have another shape than the live one."""
        return False

    def load_scales(self, view: ModelView, loaded: Mapping[str, Any]) -> None:
        """Give the layers these values. Those of other libraries' layers may be among them."""

    # After any load, what `to_empty` has left undone. `modules` are a model's, by path.

    def constants(self, modules: Mapping[str, nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
        """The non-persistent buffers that the library can compute, by name, as it would for a new model."""
        return iter(())

    def keeps_apart(self, modules: Mapping[str, nn.Module], first: str, second: str) -> bool:
        """Whether the model's config says that these two parameters are not tied."""
        return False

    # Data loaders

    def counts_own_batches(self, tree: Node) -> bool:
        """Whether this saved state holds a position that is right only for the rank and the world that saved it."""
        return False

    # `load_weights`

    # For the name of a file of weights, the JSON file beside it that `conflicts` needs.
    config_files: ClassVar[tuple[tuple[str, str], ...]] = ()

    def conflicts(self, view: ModelView, description: ModelDescription | None, configs: Mapping[str, Any]) -> list[str]:
        """Settings with which the weights would compute something else than they did, each with its remedy.

        A distckpt run has the `description`, and a folder the `configs`, by file name.
        """
        return []

    def translate(self, view: ModelView, offered: Mapping[str, Any]) -> Translation:
        """`offered` has a file's lazy tensors and other values, and None for what a `Trainable` left out."""
        return Translation.unchanged(offered)

    def is_spare(self, view: ModelView, name: str) -> bool:
        """Whether a name of the file that the model lacks is reported, but is no reason to refuse the file."""
        return False

    def advice(self, view: ModelView, names: Collection[str]) -> str | None:
        """What to do about a file with these names, of which nothing fits the model."""
        return None

    def breakable_ties(self, view: ModelView) -> Mapping[str, str]:
        """For each parameter that a file may give values of its own, the one that it is otherwise tied to."""
        return {}

    def forget_tie(self, view: ModelView, name: str) -> None:
        """`name` has been given a parameter of its own."""

    # `export`. A save describes each outermost model, in the metadata of its state dict.

    description: ClassVar[type[ModelDescription]] = ModelDescription
    has_parts: ClassVar[bool] = False  # the models inside its own are described too, for `SavedModel.part`
    needs_base: ClassVar[bool] = False  # its models are released without the frozen model that they build on

    def is_model(self, module: nn.Module) -> bool:
        """Whether the library can write this module as a folder, as `save_pretrained` does."""
        return False

    def configs(self, model: Any) -> list[Any]:
        """What `describe` depends on besides the tensors. It is called again only when one of these has changed."""
        return []

    def describe(self, model: Any, inside: Inside) -> ModelDescription:
        """It must not read or gather a tensor."""
        return ModelDescription()

    def always_saved(self, description: Any) -> Collection[str]:
        """The names, relative to the model, that `Trainable` must not leave out although they are frozen."""
        return ()

    def lay_out(self, description: Any, saved: SavedModel) -> ModelFolder:
        """Runs where the library may not be installed. Raises CheckpointError if the folder would be another model."""
        return ModelFolder(saved.state)
