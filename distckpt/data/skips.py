"""Make a script's `skip` once, although every restart of the script asks for it again."""

from collections.abc import Mapping


class Skips:
    """What a loader remembers of its skips. Each is known by its number of batches.

    A script repeats the calls that it makes before its first batch. So after a load, such a call is passed over if the
    saved run had made it before its own first batch, or at the very position that was saved.
    """

    def __init__(self) -> None:
        self._at_starts: list[int] = []  # before the first batch of this or an earlier start
        self._here: list[int] = []  # since the last batch
        self._made: list[int] = []  # of those, the ones that the script has yet to ask for again
        self._is_starting = True
        self._is_new = True  # it has seen neither a batch nor a load

    def is_due(self, batches: int) -> bool:
        """Call it once for each `skip`."""
        if batches in self._made:
            self._made.remove(batches)
            return False
        self._here.append(batches)
        return True

    def count_batch(self) -> None:
        if self._is_starting:
            self._at_starts += self._here
        self._here, self._made, self._is_starting, self._is_new = [], [], False, False

    def forget(self) -> None:
        """After a rollback, which is a new occasion to skip."""
        self._at_starts, self._made = [], list(self._here)

    def state_dict(self) -> dict[str, list[int]]:
        """Empty if there is nothing to remember."""
        return {"at_starts": list(self._at_starts), "here": list(self._here)} if self._at_starts or self._here else {}

    def would_be_undone_by(self, state: Mapping[str, list[int]]) -> bool:
        """Whether the script has skipped before its resume, and the saved run had not."""
        saved = {batches for each in state.values() for batches in each}
        return self._is_new and not saved.issuperset(self._here)

    def load_state_dict(self, state: Mapping[str, list[int]]) -> None:
        self._at_starts, self._here = list(state.get("at_starts", ())), list(state.get("here", ()))
        self._made, self._is_starting, self._is_new = [*self._at_starts, *self._here], True, False
