"""The time from a kill to the next completed step."""
