"""From the captured state to shards on disk: plan who writes what, stage it in memory, and write it."""
