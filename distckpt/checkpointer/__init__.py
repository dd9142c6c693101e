"""One attempt at a run by one set of ranks: its states, its background tasks, and when it saves."""
