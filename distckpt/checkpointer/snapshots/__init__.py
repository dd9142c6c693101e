"""Snapshots: copies of the state in host memory that outlives the ranks.

`snapshotter` is what the Checkpointer calls: start there. `schedule` says when one is taken, `protocol` which ones may
be overwritten, `layout` what each rank holds, `slots` where, `seal` finishes one, and `recovery` resumes one.
The keeper is `launcher/keeper.py`, and snapshots at rest are `run/snapshots.py`.
"""
