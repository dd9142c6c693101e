"""Find the modules of which a save has nothing, so that a resume would silently start them afresh."""

from collections.abc import Iterator

from distckpt.state.live import Live


def unsaved_state(live: Live) -> Iterator[str]:
    """A warning for each. Such a module may keep a counter in a plain attribute, or may truly have no state."""
    for path, module in live.of_kind("module"):
        view = live.view(module)
        # Torch's own layers keep nothing outside their state dict, so an empty one loses nothing.
        is_torchs = all(type(each).__module__.startswith("torch.") for each in view.modules.values())
        if not (view.state or view.running_state() or is_torchs):
            yield (
                f"{path} saves nothing, so a resume starts it afresh: its state_dict() is empty. "
                "Keep what it must remember in buffers"
            )
