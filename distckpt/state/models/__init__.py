"""Modules: their names without wrappers, what their `state_dict` leaves out, and the doubts that a load leaves."""
