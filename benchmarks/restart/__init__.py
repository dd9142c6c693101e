"""The time from a kill to the next completed step, and what a snapshot costs."""
