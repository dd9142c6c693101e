"""Which trials a case takes, how many samples of each, and in what order."""

import argparse
import shutil
from collections import defaultdict

from benchmarks import trials
from benchmarks.cases import CASES, SLOW
from benchmarks.contenders import CONTENDERS
from benchmarks.job import Job
from benchmarks.targets import SAMPLES, taking_turns
from benchmarks.trials import Figures, Trial


def contenders(name: str, options: argparse.Namespace) -> list[str]:
    """Those that run in a case."""
    chosen = [each for each in CASES[name].contenders if each in (options.only or CONTENDERS)]
    return [each for each in chosen if each in taking_turns(name)] if options.targets else chosen


class Schedule:
    """The measurements of one case. Every rank makes the same calls."""

    def __init__(self, job: Job, name: str, home: str, options: argparse.Namespace) -> None:
        self.job, self.name, self.home, self.options = job, name, home, options
        self.case = CASES[name].tiny() if options.tiny else CASES[name]
        self.chosen = [each for each in contenders(name, options) if job.world > 1 or not each.endswith("-copies")]
        self.results: dict[str, Figures] = {each: defaultdict(list) for each in self.chosen}

    def measure(self) -> dict[str, Figures]:
        together = [each for each in self.chosen if each in taking_turns(self.name)]
        if not self.options.targets:
            for contender in self.chosen:
                self._alone(contender, briefly=contender in together)
        if together:
            self._in_turns(together)
        return {contender: dict(figures) for contender, figures in self.results.items() if figures}

    def _alone(self, contender: str, briefly: bool) -> None:
        """`briefly` is for the first stall and the memory of a contender that takes its other samples in turns."""
        repeats = self.options.repeats or max(1, self.case.repeats // (2 if contender in SLOW else 1))
        trial = self._trial(contender, "alone", 1 if briefly else repeats)
        figures = self.job.run(getattr(trials, self.case.kind), trial)
        digests = figures.pop("digest", None)
        self.results[contender].update(figures)
        if digests and not briefly:
            self._resume([trial], digests[0])
        self._clear()

    def _in_turns(self, together: list[str]) -> None:
        if taking_turns(self.name, "stall", "durable"):
            repeats = self.options.repeats or SAMPLES
        else:
            repeats = 0 if self.options.targets else self.options.repeats or self.case.repeats
        group = [self._trial(contender, "turns", repeats) for contender in together]
        figures = self.job.run(trials.alternating_saves, group)
        (digest,) = figures.pop("digest")
        for key, samples in figures.items():
            contender, _, figure = key.partition("/")
            self.results[contender][figure] = samples
        self._resume(group, digest)
        self._clear()

    def _resume(self, group: list[Trial], digest: str) -> None:
        by_contender = {trial.contender: trial for trial in group}
        for way in self.case.resumes:
            world = self.job.world // 2 if way == "reshard" else self.job.world
            counts = {contender: self._resumes(contender, way) if world else 0 for contender in by_contender}
            for turn in range(max(counts.values())):
                for contender in trials.rotated([each for each in counts if turn < counts[each]], turn):
                    figures = self.job.run(trials.resume, by_contender[contender], way, digest, world=world)
                    for figure, samples in figures.items():
                        self.results[contender][figure] += samples

    def _resumes(self, contender: str, way: str) -> int:
        """How many samples. One is enough to prove the checkpoints of a variant that resumes like another."""
        case, options = self.case, self.options
        if options.no_resume or (case.kind == "training" and contender in SLOW):
            return 0
        if way == "resume" and contender in taking_turns(self.name, "resume"):
            return options.repeats or SAMPLES
        if options.targets:
            return int(way == "resume")
        if (way == "broadcast" and contender != "distckpt") or (way == "reshard" and contender == "floor"):
            return 0
        is_repeated = way != "broadcast" and case.kind == "saves" and contender in ("distckpt", "dcp-tuned")
        return options.repeats or (case.resume_repeats if is_repeated else 1)

    def _trial(self, contender: str, stage: str, repeats: int) -> Trial:
        return Trial(self.case, contender, f"{self.home}/{stage}-{contender}", repeats, self.options.batch)

    def _clear(self) -> None:
        if not self.case.s3:
            shutil.rmtree(self.home, ignore_errors=True)
        self.job.barrier()
