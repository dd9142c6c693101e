"""Values as trees of JSON that name their tensors, and back."""
