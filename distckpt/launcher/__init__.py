"""`distckpt run`: torchrun, whose restarted ranks are forked from a server that has already imported torch.

In the launcher: `agent` (start here), `rendezvous`, `stores`, `forking`, `sessions` and `internals`. In the fork
server: `server`. In a rank: `script` and `imports`. `messages` is how a rank reaches its launcher, without torch.
"""
