"""The training thread's CPU time for a save of Llama-70B's layout: `python -m benchmarks.layout_70b`.

On a GPU the copy runs by itself, so Python's time is the stall, and that depends on the number of tensors and not on
their size. So this has the 723 parameters under FSDP2 with AdamW, but narrow ones, on two ranks. It uses the GPU if
there is one, and otherwise the stand-in device. CPU time of one thread can be measured on a busy machine.
"""

import argparse
import logging
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from benchmarks.results_file import write_report
from benchmarks.states import local
from distckpt import CheckpointManager
from tests.support.cuda import run_on_cuda

WIDTH = 8
TARGETS = {True: 1.2, False: 2.0}  # by `overlap`, as multiples of one call of both `state_dict`s


def linears(*names: str) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in names})


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = linears("q_proj", "k_proj", "v_proj", "o_proj")
        self.mlp = linears("gate_proj", "up_proj", "down_proj")
        self.mlp["act_fn"] = nn.SiLU()
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)


class Llama(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm = nn.RMSNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, WIDTH, bias=False)


def build(layers: int, fused: bool) -> tuple[nn.Module, torch.optim.AdamW]:
    model, mesh = Llama(layers).cuda(), DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for parameter in model.parameters():
        moments = {key: torch.zeros_like(parameter.detach()) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.ones((), device="cuda" if fused else "cpu"), **moments}
    return model, optimizer


def cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    began = time.thread_time()
    function(*arguments)
    return time.thread_time() - began


def measure(rank: int, folder: Path, layers: int, repeats: int, fused: bool) -> dict[str, dict[str, list[float]]]:
    """For each way of saving, its samples in seconds, and those of the two baselines, taken in turn with them."""
    logging.getLogger("distckpt").setLevel(logging.WARNING)
    model, optimizer = build(layers, fused)
    state = {"model": model, "optimizer": optimizer}
    moments = (value for each in optimizer.state.values() for value in each.values())
    sources = [local(tensor.detach()) for tensor in (*model.parameters(), *moments) if tensor.is_cuda]
    targets = [torch.empty(source.shape).pin_memory() for source in sources]

    def copy() -> None:
        torch._foreach_copy_(targets, sources, non_blocking=True)
        torch.cuda.synchronize()

    results: dict[str, dict[str, list[float]]] = {}
    for kind, options in (("save", {"every": 1}), ("snapshot", {"snapshot_every": 1})):
        for overlap in (True, False):
            samples = results[f"{kind}, overlap={overlap}"] = defaultdict(list)
            with CheckpointManager(folder / f"{kind}-{overlap}", state, keep=1, overlap=overlap, **options) as manager:
                for step in range(-2, repeats + 1):  # the first three make the plan and fill the slots
                    optimizer.step()  # which has no gradients, but ends a step
                    optimizer.param_groups[0]["lr"] *= 0.99
                    sample = {
                        "state_dict": cpu_seconds(lambda: (model.state_dict(), optimizer.state_dict())),
                        "copies": 0.0 if overlap else cpu_seconds(copy),
                        "distckpt": cpu_seconds(manager.maybe_save, step + 3),
                    }
                    manager.wait()
                    for name, seconds in sample.items() if step > 0 else ():
                        samples[name].append(seconds)
                assert manager.stats()[f"{kind}s"] == repeats + 3
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--fused", action="store_true", help="keep AdamW's step counters on the device")
    parser.add_argument("--json", type=Path, help="write every sample here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = run_on_cuda(2, measure, Path(folder), options.layers, options.repeats, options.fused)[0]
    if options.json:
        write_report(options.json, results)
    print("| | Training thread | The copies | `state_dict()` | Ratio | Target |\n|---|---|---|---|---|---|")
    for name, samples in results.items():
        ours, copies, baseline = (
            1000 * statistics.median(samples[key]) for key in ("distckpt", "copies", "state_dict")
        )
        ratio, target = (ours - copies) / baseline, TARGETS[name.endswith("True")]
        verdict = "" if ratio <= target else ", **missed**"
        print(f"| {name} | {ours:.1f} ms | {copies:.1f} ms | {baseline:.1f} ms | {ratio:.2f} | {target}{verdict} |")


if __name__ == "__main__":
    main()
