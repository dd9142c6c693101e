"""The training states that are saved: built cheaply, and hashed to prove that a resume was right."""

import functools
from array import array
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from benchmarks.cases import Case
from launch.model import GPT, SIZES

MOMENTS = ("exp_avg", "exp_avg_sq")


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class State:
    model: nn.Module  # as the training loop calls it, wrapper included
    optimizer: torch.optim.AdamW
    device: torch.device
    order: list[int] = field(default_factory=list)  # empty but for the case that measures it

    @property
    def module(self) -> nn.Module:
        return self.model.module if isinstance(self.model, DistributedDataParallel) else self.model

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def frozen(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.module.parameters() if not parameter.requires_grad]

    def tensors(self) -> dict[str, Tensor]:
        """Everything that a checkpoint must hold; a tied weight appears once."""
        found = {}
        for name, parameter in self.trained().items():
            found[name] = parameter.detach()
            found |= {f"{name}/{key}": value for key, value in sorted(self.optimizer.state.get(parameter, {}).items())}
        return found

    def allocate_optimizer(self, empty_like=torch.empty_like) -> None:
        """Give AdamW its state, with the moments untouched, without taking a step."""
        for parameter in self.trained().values():
            moments = {key: empty_like(parameter.detach()) for key in MOMENTS}
            self.optimizer.state[parameter] = {"step": torch.ones((), device=self.device), **moments}

    def fill_optimizer(self) -> None:
        self.allocate_optimizer()
        _fill([state[key] for state in self.optimizer.state.values() for key in MOMENTS], seed=2)

    def advance(self) -> None:
        """Change every value, as a training step does, in a fraction of its time."""
        torch._foreach_add_([local(tensor) for tensor in self.tensors().values()], 2**-10)
        self.order.reverse()

    def nbytes(self) -> int:
        return sum(tensor.numel() * tensor.itemsize for tensor in self.tensors().values())

    def weight_bytes(self) -> int:
        """The trained weights of this rank; its whole state is three times as large."""
        return sum(local(parameter).nbytes for parameter in self.trained().values())

    def optimizer_bytes(self) -> int:
        """Of this rank."""
        return sum(local(value).nbytes for state in self.optimizer.state.values() for value in state.values())

    def digest(self) -> str:
        """Equal for equal values in any layout. Every rank calls it."""
        hashed = xxhash.xxh3_128(array("q", self.order))
        for name, tensor in self.tensors().items():
            hashed.update(name.encode())
            hashed.update((tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).cpu().reshape(-1).numpy())
        return hashed.hexdigest()


def build(case: Case, device: torch.device, seed: int) -> State:
    """A job as it starts: the optimizer has no state yet. `seed` changes the trained weights, not the frozen ones."""
    with _SkipInit():
        model = nn.ParameterList(map(torch.empty, [case.elements] * case.parameters)) if case.parameters else _gpt(case)
    model.to(device)
    if case.layout == "fsdp":
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    _fill(trained, seed)
    _fill([parameter for parameter in model.parameters() if not parameter.requires_grad], seed=3)
    if case.layout == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, init_sync=False)
    order = torch.randperm(case.integers, generator=torch.Generator().manual_seed(seed)).tolist()
    return State(model, torch.optim.AdamW(trained, lr=1e-5, fused=True), device, order)


def _gpt(case: Case) -> GPT:
    config = SIZES[case.gpt]
    model = GPT(replace(config, layers=config.layers * case.depth, width=config.width * case.width))
    if case.lora:
        model.requires_grad_(False)
        # Only the first blocks get adapters, of lower rank when wider, so that all bases train as many bytes.
        for layer in model.blocks[: config.layers].modules():
            if isinstance(layer, nn.Linear):
                layer.lora_a = nn.Parameter(torch.empty(8 // case.width, layer.in_features))
                layer.lora_b = nn.Parameter(torch.empty(layer.out_features, 8 // case.width))
    return model


class _SkipInit(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


@functools.cache
def _noise() -> Tensor:
    # A prime length, so that no two aligned blocks of a tensor are equal.
    return torch.rand(1_000_003, generator=torch.Generator().manual_seed(0)).mul_(0.02)


@torch.no_grad()
def _fill(tensors: list[Tensor], seed: int) -> None:
    """Copy from a table of small positive noise, which is many times faster than drawing every number."""
    noise = _noise()
    for index, tensor in enumerate(tensors):
        shard = dist.get_rank() if isinstance(tensor, DTensor) else 0
        start = (seed * 1009 + index * 7 + shard * 100_003) % (len(noise) // 2)
        for part in local(tensor).view(-1).split(len(noise) - start):
            part.copy_(noise[start : start + len(part)])
