"""The keeper: a process without torch that holds the slots while the ranks are gone.

`server` is that process, `client` is how ranks and launchers reach it, and `write` puts slots into the run folder.
"""
