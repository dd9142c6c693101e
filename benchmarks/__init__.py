"""Measurements of distckpt against its peers and against the physical floor."""
