"""One module for each way to save. Each has a `Saver(folder, model, optimizer, interval)`, a context manager with:

resume() -> int             load the newest whole state, and return its step
after_step(step) -> bool    save if the step is a multiple of the interval, and say so
is_writing() -> bool        whether a save is still going on in the background
"""
