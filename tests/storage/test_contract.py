"""What every storage must do."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import fsspec
import pytest
import s3fs

from distckpt.storage import aligned_buffer, open_storage


class AnyBucket(s3fs.S3FileSystem):
    """S3 under another name, so that it is used as an object store that has no class of its own is."""

    protocol = "bucket"


CLOUDS = [pytest.param(name, marks=pytest.mark.slow) for name in ("azure", "gcs")]


@pytest.fixture(params=["path", "memory", "s3", *CLOUDS, "generic filesystem", "generic bucket"])
def location(request, tmp_path):
    if request.param in ("azure", "gcs"):
        folder = request.getfixturevalue(f"{request.param}_url")
    elif request.param in ("s3", "generic bucket"):
        folder = request.getfixturevalue("s3_url").replace("s3://", "s3://" if request.param == "s3" else "bucket://")
        fsspec.register_implementation("bucket", AnyBucket, clobber=True)
    else:
        folder = {"path": "", "memory": "memory://", "generic filesystem": "local://"}[request.param] + str(tmp_path)
    return f"{folder}/new/r[u]n é*"


@pytest.fixture
def storage(location):
    return open_storage(location)


def through_one_buffer(data, size):
    buffer = aligned_buffer(size)
    for start in range(0, len(data), size):
        block = data[start : start + size]
        buffer[: len(block)] = block
        yield buffer[: len(block)]
        buffer[:] = bytes(size)


@pytest.mark.parametrize("size", [0, 4097, 8 << 20, (17 << 20) + 5])
def test_a_file_reads_back_though_its_blocks_were_overwritten(storage, size):
    data = random.Random(size).randbytes(size)
    storage.write("step/file", through_one_buffer(data, 3 << 20))
    assert storage.list("step")["file"].size == size
    assert storage.read("step/file", size) == data
    buffer = aligned_buffer(size)
    with closing(storage.open("step/file")) as reader:
        reader.read_into(0, buffer)
        assert reader.size == size
    assert bytes(buffer) == data


@pytest.mark.parametrize("cached", [False, True])
def test_threads_read_any_range_and_touch_nothing_around_it(storage, cached):
    data = random.Random(0).randbytes(50_000)
    storage.write("file", [data[:7], b"", memoryview(data)[7:]])

    def check(offset, length, shift):
        buffer = aligned_buffer(length + 12288)
        reader.read_into(offset, buffer[shift : shift + length])
        assert bytes(buffer) == bytes(shift) + data[offset : offset + length] + bytes(12288 - shift)

    ranges = [(0, 50_000, 0), (4096, 8192, 4096), (4096, 5000, 0), (3, 9000, 0), (8192, 8192, 1), (50_000, 0, 0)]
    with closing(storage.open("file", cached=cached)) as reader, ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(check, *one) for one in ranges]:
            future.result()
        for offset, length in [(49_152, 4096), (49_999, 2), (50_000, 1), (61_440, 4096)]:
            with pytest.raises(EOFError):
                reader.read_into(offset, aligned_buffer(length))


def test_a_listing_shows_what_is_directly_inside_now(storage, location):
    assert storage.list() == storage.list("a") == {}
    other = open_storage(location + "/")
    for name in ["a/one", "a/deep/two", "ab/three", "top"]:
        other.write(name, [b"12345"])
    assert {name: item.is_folder for name, item in storage.list().items()} == {"a": True, "ab": True, "top": False}
    before = storage.list("a")
    assert sorted(before) == ["deep", "one"]
    assert storage.list("a")["one"] == before["one"]
    other.write("a/one", [b"54321"])
    assert storage.list("a")["one"].stamp != before["one"].stamp
    assert storage.read("a/one", 5) == b"54321"
    assert storage.identity() == other.identity() != open_storage(location + "2").identity()


@pytest.mark.parametrize("size", [10, 9 << 20])
def test_a_write_that_fails_changes_nothing(storage, size):
    def blocks():
        yield bytes(size)
        raise KeyboardInterrupt

    storage.write("step/old", [b"old"])
    for name in ["step/old", "step/new"]:
        with pytest.raises(KeyboardInterrupt):
            storage.write(name, blocks())
    assert list(storage.list("step")) == ["old"]
    assert storage.read("step/old", 3) == b"old"


def test_a_missing_file_differs_from_one_that_is_too_long(storage):
    with pytest.raises(FileNotFoundError):
        storage.open("file")
    with pytest.raises(FileNotFoundError):
        storage.read("file", 10)
    storage.write("file", [b"12345"])
    with pytest.raises(OSError, match="at most 4 bytes"):
        storage.read("file", 4)


def test_a_folder_is_removed_only_once_it_is_empty(storage):
    storage.write("step/file", [b"1"])
    storage.write("other", [b"1"])
    storage.remove_folder("step")
    assert storage.remove("step/file", durable=True) is True
    assert storage.remove("step/file") is False
    storage.remove_folder("step")
    storage.remove_folder("step")
    # SeaweedFS goes on listing an empty folder, and only S3's own requests can tell it to stop.
    assert list(storage.list()) == ["other"] or storage.url.startswith("bucket://")
    assert storage.list("step") == {}


@pytest.mark.parametrize("location", ["generic bucket"], indirect=True)
def test_a_missing_bucket_of_any_store_is_not_an_empty_folder(location):
    with pytest.raises(OSError, match="bucket does not exist"):
        open_storage("bucket://no-such/run").list()
