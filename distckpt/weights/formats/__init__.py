"""The file formats of others, read into trees of plain values and lazy tensors. No code from a file is run."""
