"""The files of one checkpoint: its manifest and its shards. Knows nothing of ranks or of torch."""
