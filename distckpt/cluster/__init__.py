"""Everything that passes between ranks."""

from distckpt.cluster.channel import Channel
from distckpt.cluster.disks import Disks, Place
from distckpt.cluster.join import Cluster

__all__ = ["Channel", "Cluster", "Disks", "Place"]
