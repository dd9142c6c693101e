"""A job of three nodes is hit by one fault after another, and must end with the weights of an undisturbed run."""
