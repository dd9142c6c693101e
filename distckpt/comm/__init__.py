"""Everything that passes between ranks: connections, a failure detector, and a group with named, typed collectives."""

from distckpt.comm.group import Gathered, Group
from distckpt.comm.join import Cluster

__all__ = ["Cluster", "Gathered", "Group"]
