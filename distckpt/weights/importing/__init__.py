"""A training checkpoint that something else wrote, turned into the trees that `manager.load` binds to the state."""
