"""What saves and resumes will cost, from the speeds that were measured."""

from distckpt.check.findings import OK, WARNING, Finding, Report, format_seconds
from distckpt.sizes import format_size

_LAUNCHER_GRACE_SECONDS = 30


def estimate_cost(report: Report, hosts: int, copies: int) -> list[Finding]:
    """For a checkpoint of the report's size that is spread evenly over the ranks."""
    size, write = report.size, report.value("directory", "write_bytes_per_second")
    read, copy = report.value("directory", "read_bytes_per_second"), report.value("memory", "copy_bytes_per_second")
    if not (size and write and read and copy):
        return []
    link = report.value("network", "link_bytes_per_second")
    writing = max(size * copies / write, size * (copies - 1) / hosts / link if link else 0)
    stall = size / report.world_size / copy
    save = stall + writing + (report.value("directory", "commit_seconds") or 0)
    if any(finding.status == WARNING for finding in report.findings["memory"]):
        stall = save
    findings = [
        _about("stall", stall, "of training for each save, if the state is in the CPU's memory"),
        _about("save", save, f"until {format_size(size)} are durable"),
        _about("resume", size / read, "to read them"),
    ]
    last_save = save
    if upload := report.value("mirror", "write_bytes_per_second"):
        findings.append(_about("upload", size / upload, "more until they are in the mirror"))
        last_save += size / upload
    if last_save > _LAUNCHER_GRACE_SECONDS:
        text = f"the last save takes about {format_seconds(last_save)}, and by default torchrun waits 30 s for it"
        remedy = "Set torchrun's --shutdown-timeout and the scheduler's grace period to more than that."
        findings.append(Finding("preemption", WARNING, text, remedy))
    return findings


def _about(name: str, seconds: float, text: str) -> Finding:
    return Finding(name, OK, f"about {format_seconds(seconds)} {text}", values={f"{name}_seconds": seconds})
