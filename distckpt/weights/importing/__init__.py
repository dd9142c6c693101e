"""`manager.load` from a training checkpoint that something else wrote: which part goes into which entry, and how."""
