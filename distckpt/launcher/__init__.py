"""`distckpt run`: torchrun, with ranks forked from a server that has already imported torch.

In the launcher: `agent` (start here), `rendezvous`, `forking` and `internals`. In the fork server: `server`. In a rank:
`script` and `variables`. `messages` is how a rank reaches its launcher, and imports no torch.
"""
