"""Optimizers: their state by parameter names, what trains through them, and the schedulers that drive them."""
