"""Snapshots: copies of the state in host memory that outlives the ranks.

`snapshotter` is what the Checkpointer calls: start there.

    schedule   when one is taken               layout    what each rank holds, and sends to other nodes
    rotation   takes one into a free slot      room      the memory that that needs
    protocol   which slots are free            slots     the memfds
    seal       finishes one                    notes     what it says of the commits around it
    recovery   resumes one                     keepers   the job's keepers, and their tokens

The keeper is `launcher/keeper.py`, and snapshots at rest are `run/snapshots.py`.
"""
