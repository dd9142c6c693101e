"""Choose a checkpoint, bring its bytes to the ranks that need them, and repair what was missing."""
