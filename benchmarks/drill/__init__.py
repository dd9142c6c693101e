"""A job of three nodes loses one after another, and must end with the weights of an undisturbed run."""
