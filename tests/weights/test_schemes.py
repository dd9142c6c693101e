import hashlib
import json
import sys
import types
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import fsspec
import pytest
from safetensors.torch import save

from distckpt import CheckpointError, CheckpointNotFoundError, CorruptCheckpointError
from distckpt.weights import open_source, register_scheme
from distckpt.weights.fetch import downloads
from tests.support.ranks import run_ranks
from tests.weights.models import assert_same, net, saved

DATA = saved(net().state_dict())
SHA256, MD5 = hashlib.sha256(DATA).hexdigest(), hashlib.md5(DATA).hexdigest()


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(downloads, "_PAUSES", (0, 0, 0))


def cache_files(tmp_path):
    return [path for path in (tmp_path / "torch-home").rglob("*") if path.is_file() and path.name != "lock"]


def sharded(model):
    state = model.state_dict()
    files = {f"{name}.safetensors": save({name: value}) for name, value in state.items()}
    index = {"weight_map": {name: f"{name}.safetensors" for name in state}}
    return {**files, "model.safetensors.index.json": json.dumps(index).encode()}


def test_home_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.pth").write_bytes(DATA)
    assert_same(open_source("~/a.pth"), net())
    assert_same(open_source(f"file://{tmp_path}/a.pth"), net())


def test_a_download_survives_passing_faults_and_is_then_cached(server):
    server.files["/a.pth"], server.faults = DATA, [503, "cut"]
    for _ in range(2):
        assert_same(open_source(f"{server.url}/a.pth"), net())
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("body", "faults", "error", "text", "requests"),
    [
        (None, [], CheckpointNotFoundError, "404", 1),
        (DATA, [403], CheckpointError, "403", 1),
        (DATA, ["cut"] * 9, CheckpointError, "bytes arrived", 4),
        (b"<html>Sign in</html>", [], CorruptCheckpointError, "HTML", 1),
    ],
    ids=["absent", "forbidden", "cut", "login page"],
)
def test_a_failed_download_leaves_nothing_and_tells_no_secret(server, tmp_path, body, faults, error, text, requests):
    server.files["/a.pth"], server.faults = body, list(faults)
    with pytest.raises(error, match=text) as caught:
        open_source(f"{server.url}/a.pth?signature=hunter2")
    assert "hunter2" not in str(caught.value)
    assert (len(server.requests), cache_files(tmp_path)) == (requests, [])


def test_a_login_in_the_url_is_sent_but_never_shown(server):
    server.files["/a.pth"] = DATA
    source = open_source(server.url.replace("//", "//user:p%40ss@") + "/a.pth")
    assert (server.login, source.label) == ("Basic " + b64encode(b"user:p@ss").decode(), f"{server.url}/a.pth")


def open_twice_at_once(rank, url):
    with ThreadPoolExecutor(2) as pool:
        for source in pool.map(open_source, [url, url]):
            assert_same(source, net())


def test_concurrent_processes_download_once(server):
    server.files["/a.pth"] = DATA
    run_ranks(3, open_twice_at_once, f"{server.url}/a.pth")
    assert len(server.requests) == 1


def test_equal_names_at_other_addresses_are_other_files(server):
    for seed in 1, 2:
        server.files[f"/{seed}/model.pth"] = saved(net(seed).state_dict())
        assert_same(open_source(f"{server.url}/{seed}/model.pth"), net(seed))


def test_an_index_brings_its_shards(server):
    server.files = {f"/m/{name}": data for name, data in sharded(net()).items()}
    assert_same(open_source(f"{server.url}/m/model.safetensors.index.json"), net())


@pytest.mark.parametrize("remote", [True, False])
def test_checksums_given_and_in_names_are_enforced(server, tmp_path, remote):
    def put(name):
        server.files[f"/{name}"] = DATA
        (tmp_path / name).write_bytes(DATA)
        return f"{server.url}/{name}" if remote else tmp_path / name

    for name, checksum in ("a.pth", f"md5:{SHA256[:32]}"), ("a.pth", f"sha256:{MD5}"), ("resnet50-0676ba61.pth", None):
        with pytest.raises(CorruptCheckpointError, match="was expected"):
            open_source(put(name), checksum=checksum)
    assert not cache_files(tmp_path)
    for name, checksum in (
        ("a.pth", f"md5:{MD5}"),
        ("resnet50-0676ba61.pth", f"sha256:{SHA256.upper()}"),
        (f"net-{SHA256[:16]}.pth", None),
        ("net-20240131.pth", None),
    ):
        assert_same(open_source(put(name), checksum=checksum), net())
    with pytest.raises(CheckpointError, match="md5:"):
        open_source(put("a.pth"), checksum=MD5)


def test_a_damaged_file_in_the_cache_is_fetched_again(server, tmp_path):
    server.files["/a.pth"] = DATA
    open_source(f"{server.url}/a.pth")
    cache_files(tmp_path)[0].write_bytes(DATA[:-1])
    assert_same(open_source(f"{server.url}/a.pth", checksum=f"sha256:{SHA256}"), net())


def test_fsspec_files_and_folders_are_fetched_again_when_they_change(tmp_path):
    store, root = fsspec.filesystem("memory"), f"memory:/{tmp_path}"
    for seed in 1, 2:
        store.pipe({f"{root}/{name}": data for name, data in sharded(net(seed)).items()})
        store.pipe(f"{root}/a.pth", saved(net(seed).state_dict()))
        assert_same(open_source(root), net(seed))
        assert_same(open_source(f"{root}/a.pth"), net(seed))
    with pytest.raises(CheckpointNotFoundError):
        open_source(f"{root}/absent.pth")
    store.rm(root, recursive=True)


def test_the_hub(server, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    server.headers = lambda body: {
        "X-Repo-Commit": "0" * 40,
        **({"ETag": hashlib.sha256(body).hexdigest()} if body else {"X-Error-Code": "EntryNotFound"}),
    }
    server.files = {f"/org/net/resolve/main/{name}": data for name, data in sharded(net(1)).items()}
    server.files["/org/net/resolve/v2/unet/pytorch_model.bin"] = DATA
    assert_same(open_source("hf://org/net"), net(1))
    assert_same(open_source("hf://org/net@v2/unet"), net())
    assert_same(open_source("hf://org/net@v2/unet/pytorch_model.bin"), net())
    with pytest.raises(CheckpointNotFoundError):
        open_source("hf://org/net/absent.bin")


def test_torchvision_names_go_through_the_installed_torchvision(server, monkeypatch):
    class Weights(Enum):
        IMAGENET1K_V1 = 1
        IMAGENET1K_V2 = 2
        DEFAULT = IMAGENET1K_V2

        @property
        def url(self):
            return f"{server.url}/{self.value}.pth"

    server.files = {f"/{seed}.pth": saved(net(seed).state_dict()) for seed in (1, 2)}
    models = types.SimpleNamespace(get_model_weights={"resnet50": Weights}.__getitem__)
    monkeypatch.setitem(sys.modules, "torchvision.models", models)
    assert_same(open_source("torchvision://resnet50"), net(1))
    assert_same(open_source("torchvision://resnet50.default"), net(2))
    with pytest.raises(CheckpointNotFoundError, match="IMAGENET1K_V2"):
        open_source("torchvision://resnet50.v9")


def test_the_longest_prefix_wins_and_a_duplicate_needs_force(tmp_path):
    (tmp_path / "a.pth").write_bytes(saved(net(1).state_dict()))
    register_scheme("zoo://private/", lambda source: DATA)

    @register_scheme("zoo://")
    def fetch(source):
        return tmp_path / source.removeprefix("zoo://")

    assert_same(open_source("zoo://private/a.pth"), net())
    assert_same(open_source("zoo://a.pth"), net(1))
    with pytest.raises(CheckpointError, match="force=True"):
        register_scheme("zoo://", fetch)
    register_scheme("zoo://", lambda source: "zoo://private/b", force=True)
    assert_same(open_source("zoo://a.pth"), net())


def test_unknown_schemes_and_circular_aliases_are_errors():
    register_scheme("zoo://", lambda source: source)
    with pytest.raises(CheckpointError, match="circle"):
        open_source("zoo://a")
    for source in "open-mmlab://resnet50", "cluster:s3://bucket/a.pth":
        with pytest.raises(CheckpointError, match=r"unknown scheme.*hf://.*zoo://.*s3"):
            open_source(source)
