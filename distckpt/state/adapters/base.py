"""What an adapter is."""

from abc import ABC, abstractmethod
from typing import Any

from distckpt.format.nodes import Node
from distckpt.state.binding import Binding
from distckpt.state.plan import Finish
from distckpt.state.walk import Walk


class Adapter(ABC):
    """How one kind of live object is recognised, saved and restored in place. Adapters hold no state.

    `path` is the object's place in the state, such as "progress/best", and `depth` is 0 for an entry itself.
    """

    # What the rest of the code takes its objects for. A new adapter subclasses the nearest one, and shares its kind.
    kind: str

    @abstractmethod
    def matches(self, obj: Any) -> bool: ...

    def subject(self, obj: Any) -> Any:
        """What `encode` and `bind` are to be given for an object that matches."""
        return obj

    def get_state(self, obj: Any) -> Any:
        """Of an object that keeps a state of its own. It is asked once in each save or load."""
        return obj.state_dict()

    def set_state(self, obj: Any, state: Any) -> None:
        obj.load_state_dict(state)

    def encode(self, walk: Walk, obj: Any, path: str, depth: int) -> Node:
        """The object's tree. By default it is saved as a plain value."""
        return walk.value(obj, path, depth)

    @abstractmethod
    def bind(self, binding: Binding, obj: Any, node: Node, path: str, depth: int) -> Finish | None:
        """Add to `binding.plan`, and return the step that will restore `obj`. Must not change `obj` itself.

        None means that `obj` cannot take this node. An item of a container is then replaced, and for an entry that is
        a mismatch.
        """
