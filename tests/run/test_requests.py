"""An operator's requests, as files."""

from distckpt.run.requests import clear, pending, post
from distckpt.storage import open_storage


def test_a_request_is_served_once_and_a_later_one_is_not_lost(tmp_path):
    storage = open_storage(tmp_path)
    assert pending(storage) == []
    post(storage, "save")
    (first,) = pending(storage)
    later = [post(storage, "save"), post(storage, "stop")]
    clear(storage, first)
    assert pending(storage) == later
    assert [request.kind for request in later] == ["save", "stop"]
    for request in later:
        clear(storage, request)
    assert list(tmp_path.iterdir()) == []


def test_a_request_can_be_made_with_touch_and_other_files_are_none(tmp_path):
    (tmp_path / ".distckpt-requests").mkdir()
    for name in ["stop", "save-1.0a1b2c3d.tmp", "notes"]:
        (tmp_path / ".distckpt-requests" / name).touch()
    assert [request.kind for request in pending(open_storage(tmp_path))] == ["stop"]
