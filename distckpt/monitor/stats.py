"""The numbers behind `manager.stats()`."""

import threading

from distckpt.monitor.events import Event


class Stats:
    """Named numbers of this process. A name is absent until its value is known. Any thread may use it."""

    def __init__(self) -> None:
        self._values: dict[str, float] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type["Stats"], tuple[()]]:
        """A copy for another process begins empty."""
        return Stats, ()

    def read(self) -> dict[str, float]:
        with self._lock:
            return dict(self._values)

    def set(self, **values: float) -> None:
        with self._lock:
            self._values.update({name: float(value) for name, value in values.items()})

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._values[name] = self._values.get(name, 0.0) + amount

    def take_in(self, event: Event) -> None:
        details = event.details
        match event.kind:
            case "started":
                self.set(restarts=details["restarts"])
            case "resumed":
                self.set(restarts=details["restarts"], resumed_step=event.step, resume_seconds=details["seconds"])
                if details["tier"] in ("directory", "mirror"):
                    self.set(durable_step=event.step)
            case "saved":
                self.set(durable_step=event.step, durable_seconds=details["durable_seconds"], nbytes=details["nbytes"])
                self.add(saves=1)
            case "save_failed":
                self.add(failed_saves=1)
            case "diverged":
                self.set(diverged_step=event.step)
            case "mirrored":
                newest = max(event.step, self.read().get("mirrored_step", 0))  # older ones may follow the newest
                self.set(mirrored_step=newest, mirror_seconds=details["seconds"])
