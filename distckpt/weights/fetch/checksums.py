"""Check a file against the checksum that the user gave, or that its name carries."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from distckpt.errors import CheckpointError, CorruptCheckpointError

# Digits alone are far more often a date or a step than a hash.
_IN_NAME = re.compile(r".*-(?=[0-9]*[a-f])([0-9a-f]{8,64})\.[a-z.]+")


@dataclass(frozen=True)
class Checksum:
    """The digest that a file should have, and what to say if it has another."""

    algorithm: str
    start: str  # of the hexadecimal digest
    advice: str

    @staticmethod
    def expected(given: str | None, name: str = "") -> "Checksum | None":
        if given is not None:
            match = re.fullmatch(r"(md5|sha256):([0-9a-f]{8,64})", str(given).lower())
            if not match:
                raise CheckpointError(f'checksum={given!r} is not "md5:" or "sha256:" and at least 8 hex digits.')
            return Checksum(match[1], match[2], "The file is damaged, or is another one.")
        match = _IN_NAME.fullmatch(name)
        advice = "The file is damaged. If its name holds no hash after all, pass the digest above as `checksum`."
        return Checksum("sha256", match[1], advice) if match else None

    def verify(self, path: Path, label: object) -> None:
        digest = hashlib.new(self.algorithm, usedforsecurity=False)
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        if not digest.hexdigest().startswith(self.start):
            raise CorruptCheckpointError(
                f"{label} has {self.algorithm}:{digest.hexdigest()}, but {self.start} was expected. {self.advice}"
            )
