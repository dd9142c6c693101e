"""Asking a running job to save."""

from distckpt.run import requests
from distckpt.run.run import Location
from distckpt.storage import open_storage


def request_save(directory: Location) -> None:
    """Have the job that writes to `directory` save in a `maybe_save` soon. Any one process or thread may ask."""
    requests.post(open_storage(directory), "save")
