"""Checkpoints at rest, without torch: list, select, verify, label, prune and replicate them, in all their tiers."""
