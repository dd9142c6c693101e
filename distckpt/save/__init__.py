"""From a snapshot of the state to a durable commit, and what follows it: retention and the mirror."""
