"""The memory tier. A snapshot is a copy of the state in host memory that outlives the ranks.

The Checkpointer calls `recovery` to resume one, and `staging` to stage its saves. With `snapshot_every` that is a
`snapshotter`: start there.

    schedule   when one is taken               layout     what each rank holds, and sends to other nodes
    rotation   takes one into a free slot      slots      the memfds
    protocol   which slots are free            notes      what it says of the commits around it
    seal       finishes one                    crashes    marks an attempt that crashed on one
    keepers    a job's keepers and tokens      disk       makes room for a save on a full disk
    keeper/    the process that holds slots    inventory  finds snapshots at rest

The last two need no torch.
"""
