"""Tests that run in an environment of their own, by scripts/test-framework."""
