"""The contenders, by name."""

from functools import partial

from benchmarks.contenders.floor import Floor, PlainTransfer
from benchmarks.contenders.ours import Distckpt
from benchmarks.contenders.peers import DcpDefault, DcpTuned, TorchCheckpointing, TorchSave, TorchSnapshot

CONTENDERS = {
    "distckpt": Distckpt,
    "distckpt-overlap": partial(Distckpt, overlap=True),
    "distckpt-copies": partial(Distckpt, copies=2),
    "floor": Floor,
    "floor-copies": partial(Floor, copies=2),
    "plain-transfer": PlainTransfer,
    "torch.save": TorchSave,
    "dcp-default": DcpDefault,
    "dcp-tuned": DcpTuned,
    "dcp-process": partial(DcpTuned, process=True),
    "dcp-overlap": partial(DcpTuned, overlap=True),
    "torchsnapshot": TorchSnapshot,
    "torch_checkpointing": TorchCheckpointing,
}
