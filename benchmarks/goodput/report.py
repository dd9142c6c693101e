"""The figures that follow from the contenders' results, the target, and the tables."""

from itertools import combinations

from benchmarks.goodput.accounting import best_interval, expected_loss

OURS = "distckpt"
LABELS = {OURS: "distckpt", "dcp-tuned": "torchrun with tuned DCP", "torch.save": "torchrun with torch.save"}
LOSSES = ("saving", "redoing", "restarting")
TARGET = 4  # times less time lost than the best peer
REAL_FAILURE_SECONDS = 3 * 3600


def lost(result: dict) -> float:
    return sum(result["seconds"][part] for part in LOSSES)


def useful_share(result: dict) -> float:
    return result["seconds"]["useful"] / sum(result["seconds"].values())


def at_real_failure_rate(result: dict) -> dict:
    """Computed, not measured: what this run's costs come to at the best interval for one failure in three hours."""
    step, save = result["step_seconds"], max(result["save_seconds"], 0)
    interval = best_interval(step, save, REAL_FAILURE_SECONDS)
    loss = expected_loss(interval * step, save, REAL_FAILURE_SECONDS, result["restart_seconds"])
    return {"interval": interval, "lost_share": loss / (1 + loss)}


def check_losses(results: dict[str, dict]) -> None:
    """A contender that resumed a wrong state would go on with other losses than the rest."""
    for one, other in combinations(results, 2):
        ours, theirs = results[one]["losses"], results[other]["losses"]
        if wrong := [int(step) for step in ours.keys() & theirs.keys() if ours[step] != theirs[step]]:
            raise ValueError(f"{one} and {other} have different losses from step {min(wrong)} on")


def finished(report: dict) -> set[str]:
    """The contenders that have been through all kills."""
    return {name for name, result in report["results"].items() if len(result["kills"]) == report["setup"]["kills"]}


def conclude(report: dict) -> dict:
    """The target is judged once distckpt and its peers in this run have finished."""
    results = report["results"]
    conclusions: dict = {"computed": {name: at_real_failure_rate(result) for name, result in results.items()}}
    if finished(report) == results.keys() > {OURS}:
        peer = min(results.keys() - {OURS}, key=lambda name: lost(results[name]))
        ratio = lost(results[peer]) / lost(results[OURS])
        conclusions["target"] = {"against": peer, "ratio": ratio, "limit": TARGET, "met": ratio >= TARGET}
    return conclusions


def markdown(report: dict) -> str:
    results = {name: report["results"][name] for name in LABELS if name in report["results"]}
    lines = ["| Measured | Kills | Useful | Time lost | Saving | Redoing | Restarting |", "|---" * 7 + "|"]
    for name, result in results.items():
        parts = " | ".join(f"{result['seconds'][part]:.1f} s" for part in LOSSES)
        whole = f"{len(result['kills'])} | {useful_share(result):.1%} | {lost(result):.1f} s"
        lines.append(f"| {LABELS[name]} | {whole} | {parts} |")
    lines += ["", "| Costs | Plain step | Save | Restart | Interval | Best interval in hindsight |", "|---" * 6 + "|"]
    for name, result in results.items():
        step, save = result["step_seconds"], result["save_seconds"]
        costs = f"{step * 1e3:.0f} ms | {save * 1e3:.0f} ms | {result['restart_seconds']:.2f} s"
        hindsight = best_interval(step, save, report["setup"]["mean_gap_seconds"])
        lines.append(f"| {LABELS[name]} | {costs} | {result['interval']} steps | {hindsight} steps |")
    lines += ["", "| Computed for one failure in three hours | Useful | Lost in a day | Interval |", "|---" * 4 + "|"]
    for name in results:
        share, interval = report["computed"][name]["lost_share"], report["computed"][name]["interval"]
        lines.append(f"| {LABELS[name]} | {1 - share:.2%} | {share * 24 * 60:.1f} min | {interval} steps |")
    if target := report.get("target"):
        verdict = "met" if target["met"] else "MISSED"
        comparison = f"{LABELS[target['against']]}, loses {target['ratio']:.1f} x as much time as distckpt"
        lines += ["", f"The best peer, {comparison}. The target is {TARGET} x: {verdict}."]
    return "\n".join(lines)
