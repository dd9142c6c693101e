"""Live objects: their adapters, the capture for a save, and the binder for a load."""

from distckpt.state import adapters as adapters  # which registers the kinds of entry
