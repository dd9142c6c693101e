"""The targets, each a figure of distckpt's as a ratio to a reference from the same run.

`TARGETS` are close to what they are measured against, so the two take turns, for `SAMPLES` samples each. `GUARDS`
compare with slower peers, and bound memory and growth. They take a few samples.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from benchmarks.cases import DCP, PEERS

MB = 1_000_000
SAMPLES = 15  # the floor's own stall varies by a quarter


class Run:
    """The medians of a run. What was not measured is a KeyError."""

    def __init__(self, report: dict) -> None:
        self.results, self.world = report["results"], report["machine"]["ranks"]
        self.cuda = report["machine"]["device"] != "cpu"

    def __call__(self, case: str, contender: str, figure: str) -> float:
        return median(self.results[case][contender][figure])


@dataclass(frozen=True)
class Target:
    case: str
    figure: str
    limit: float
    reference: Callable[[Run, "Target"], tuple[str, float]]  # its name and its value
    contender: str = "distckpt"
    cuda_only: bool = False
    peer: str = ""  # the contender that it takes turns with


def best(*contenders: str, figure: str = ""):
    def reference(run: Run, target: Target) -> tuple[str, float]:
        wanted, results = figure or target.figure, run.results[target.case]
        values = {name: run(target.case, name, wanted) for name in contenders if wanted in results.get(name, {})}
        name = min(values, key=values.get, default=contenders[0])
        return f"{name} {figure}".strip(), values[name]

    return reference


def paired(case: str, contender: str, figure: str, limit: float, peer: str, peer_figure: str = "") -> Target:
    return Target(case, figure, limit, best(peer, figure=peer_figure), contender, peer=peer)


def fixed(label: str, value: float):
    return lambda run, target: (label, value)


def share_plus(megabytes: int):
    def reference(run: Run, target: Target) -> tuple[str, float]:
        return f"state / N + {megabytes} MB", run(target.case, "distckpt", "state") / run.world + megabytes * MB

    return reference


def scaled(case: str, factor: int):
    label = f"{factor} x {case}" if factor > 1 else case
    return lambda run, target: (label, factor * run(case, target.contender, target.figure))


def _one_copy(run: Run, target: Target) -> tuple[str, float]:
    return "distckpt + 128 MB", run(target.case, "distckpt", target.figure) + 128 * MB


def _trained(run: Run, target: Target) -> tuple[str, float]:
    return "trained state", run(target.case, "distckpt", "state")


BOUNDED = fixed("256 MB", 256 * MB)
SCALING = ("stall", "durable", "resume", "save_memory")

TARGETS = [
    paired("gpt2", "distckpt", "stall", 1.1, "floor"),
    paired("ints", "distckpt", "stall", 2, "torch.save"),
    paired("gpt2", "distckpt", "durable", 1.1, "floor"),
    paired("fsdp", "distckpt", "durable", 1.1, "floor"),
    paired("gpt2", "distckpt-copies", "durable", 1.1, "floor-copies"),
    paired("gpt2", "distckpt", "resume", 1.1, "floor"),
    paired("s3", "distckpt", "resume", 1.25, "plain-transfer", "download"),
    # The base's fingerprint must not depend on how it is sharded, so it costs more than the floor's plain hash.
    paired("lora-12", "distckpt", "resume", 6, "floor"),
]
GUARDS = [
    Target("gpt2", "stall", 0.7, best(*DCP)),
    Target("gpt2", "stall", 1.2, best("floor"), cuda_only=True),
    Target("gpt2", "first_stall", 0.5, best(*DCP)),
    *(Target("gpt2", "first_stall", 2, best(name, figure="stall"), name) for name in ("distckpt", "distckpt-overlap")),
    Target("gpt2", "save_memory", 1, share_plus(64)),
    Target("gpt2", "save_device_memory", 1, fixed("64 MB", 64 * MB)),
    Target("gpt2", "resume", 0.7, best(*DCP)),
    Target("gpt2", "resume_memory", 1, BOUNDED),
    Target("gpt2", "broadcast_memory", 1, BOUNDED),
    Target("gpt2", "stall", 1, fixed("20 ms", 0.020), "distckpt-overlap", cuda_only=True),
    Target("gpt2", "stall", 1.1, best("distckpt"), "distckpt-copies"),
    Target("gpt2", "save_memory", 1, _one_copy, "distckpt-copies"),
    Target("unwrapped", "stall", 1, best(*PEERS)),
    Target("fsdp", "stall", 1, best(*DCP)),
    Target("fsdp", "durable", 0.7, best(*DCP)),
    Target("fsdp", "reshard", 0.7, best(*DCP)),
    Target("fsdp", "reshard_memory", 1, BOUNDED),
    *(Target("bytes-5gb", figure, 1.2, scaled("bytes-500mb", 10)) for figure in SCALING),
    Target("lora-12", "written", 1.1, _trained),
    Target("lora-48", "written", 1.1, _trained),
    Target("lora-wide", "stall", 1.2, scaled("lora-12", 1)),
    Target("lora-48", "stall", 1.2, scaled("lora-12", 1)),
    Target("maybe-save", "call", 0.01, fixed("20 ms step", 0.020)),
    Target("s3", "durable", 1.25, best("plain-transfer")),
    Target("s3", "resume", 1.25, best("plain-transfer")),
    Target("s3", "save_memory", 1, share_plus(256)),
    Target("s3", "resume_memory", 1, BOUNDED),
]


def taking_turns(case: str, *figures: str) -> set[str]:
    """The contenders that a target compares in this case: by one of `figures`, if any are given."""
    targets = [target for target in TARGETS if target.case == case and (not figures or target.figure in figures)]
    return {name for target in targets for name in (target.contender, target.peer)}


def judge(report: dict) -> list[dict]:
    """A verdict on each target whose figure and reference were both measured."""
    run, verdicts = Run(report), []
    for target in (*TARGETS, *GUARDS):
        if target.cuda_only and not run.cuda:
            continue
        try:
            value = run(target.case, target.contender, target.figure)
            against, reference = target.reference(run, target)
        except KeyError:
            continue
        verdicts.append(
            {
                "case": target.case,
                "contender": target.contender,
                "figure": target.figure,
                "value": value,
                "against": against,
                "reference": reference,
                "ratio": value / reference if reference > 0 else None,  # noise can make a difference negative
                "limit": target.limit,
                "guard": not target.peer,
                "samples": len(run.results[target.case][target.contender][target.figure]),
                "met": reference > 0 and value <= target.limit * reference,
            }
        )
    return verdicts
