"""`python -m distckpt`."""

from distckpt.cli import main

main()
