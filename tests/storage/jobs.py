"""A state whose every value follows from the step, and ways to look at checkpoints without distckpt."""

import json
from pathlib import Path

import torch
from safetensors.torch import load

from distckpt import PerRank
from distckpt.storage import remote

RECORDS = ".distckpt-attempts"
MEGABYTE = 1 << 20


def values(step, megabytes):
    return torch.randn(megabytes * MEGABYTE // 4096, 1024, generator=torch.Generator().manual_seed(step))


class Job:
    def __init__(self, rank=0, megabytes=1):
        self.rank, self.megabytes = rank, megabytes
        self.weights, self.own = values(0, megabytes), {"value": None}
        self.state = {"weights": self.weights, "own": PerRank(self.own)}

    def advance(self, step):
        self.weights.copy_(values(step, self.megabytes))
        self.own["value"] = [self.rank, step]
        return step

    def is_at(self, step):
        return torch.equal(self.weights, values(step, self.megabytes)) and self.own["value"] == [self.rank, step]


def be_impatient(set_attribute=setattr):
    set_attribute(remote, "PATIENCE_SECONDS", 0.3)
    set_attribute(remote, "SHORT_PATIENCE_SECONDS", 0.1)


def committed(names):
    return sorted(int(name[5:13]) for name in map(str, names) if name.endswith("/manifest.json"))


def folders_of(names):
    return {name.partition("/")[0] for name in names}


def local_steps(folder):
    return committed(path.relative_to(folder) for path in Path(folder).rglob("*"))


def check_objects(server, url):
    """Every object is a manifest or a shard that the safetensors library opens."""
    client, prefix = server.client(), url.removeprefix("s3://test/")
    for name in server.keys(url):
        data = client.get_object(Bucket="test", Key=f"{prefix}/{name}")["Body"].read()
        assert load(data) if name.endswith(".safetensors") else json.loads(data)["format"].startswith("distckpt")
