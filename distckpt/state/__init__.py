"""Live objects to a tree of values and tensors, and back."""
