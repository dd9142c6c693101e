"""Find the runs below a folder that is not one itself."""

from collections import deque
from contextlib import suppress

from distckpt.run.folder import inside, is_step_folder
from distckpt.run.labels import PINNED_PREFIX
from distckpt.storage import Storage

# The folder may be a home, or hold a data set.
MAX_DEPTH = 4
MAX_LISTINGS = 500
MAX_ITEMS = 100_000


def runs_below(storage: Storage) -> tuple[list[str], bool]:
    """The folders that hold step folders, the nearest first, and whether the search got to its end."""
    runs, waiting, listings, items = [], deque([""]), 0, 0
    while waiting and listings < MAX_LISTINGS and items < MAX_ITEMS:
        folder, listings = waiting.popleft(), listings + 1
        with suppress(PermissionError):
            listing = storage.list(folder)
            items += len(listing)
            folders = sorted(name for name, item in listing.items() if item.is_folder)
            if any(map(is_step_folder, folders)):
                runs.append(folder)
            elif folder.count("/") + 1 < MAX_DEPTH:
                waiting += (inside(folder, name) for name in folders if not name.startswith((".", PINNED_PREFIX)))
    return [storage.path(folder) for folder in runs if folder], not waiting
