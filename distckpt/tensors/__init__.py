"""Tensors of every kind: where their elements lie, subclasses, and fingerprints."""
