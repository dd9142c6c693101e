"""From a path, a URL or a name in someone's zoo to files on this machine."""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import IO, TypeVar, overload
from urllib.parse import quote, urljoin

from distckpt.errors import CheckpointError, CheckpointNotFoundError
from distckpt.redaction import redact, safe_cause
from distckpt.run.run import Location, is_checkpoint
from distckpt.weights.fetch.checksums import Checksum
from distckpt.weights.fetch.downloads import cached, copy, download
from distckpt.weights.formats import deepspeed
from distckpt.weights.formats.files import (
    MAIN_FILES,
    SINGLE,
    WEIGHTS_FILES,
    Files,
    config_beside,
    files_beside,
    files_in,
)
from distckpt.weights.formats.training import is_training_folder, training_files

Fetch = TypeVar("Fetch", bound=Callable[[str], Location | bytes])
Found = Files | str  # a string is a distckpt checkpoint, which is read where it lies

_URL = re.compile(r"[A-Za-z][\w+.:-]*(?=://)")
_MOST_ALIASES = 16


@dataclass(frozen=True)
class _SourceRequest:
    source: str
    checksum: str | None
    whole_run: bool
    aliases: int = 0


@overload
def register_scheme(prefix: str, fetch: Fetch, *, force: bool = False) -> Fetch: ...
@overload
def register_scheme(prefix: str, fetch: None = None, *, force: bool = False) -> Callable[[Fetch], Fetch]: ...
def register_scheme(prefix: str, fetch: Fetch | None = None, *, force: bool = False) -> object:
    """Have `fetch(source)` answer for sources that start with `prefix`; without `fetch`, a decorator.

    It returns the file's bytes, or another source: a path, a URL, or a name in any scheme. The longest prefix wins.
    """
    if fetch is None:
        return lambda function: register_scheme(prefix, function, force=force)
    if not isinstance(prefix, str) or not prefix or not callable(fetch):
        raise CheckpointError(
            f'register_scheme takes a prefix like "zoo://" and a function, not {prefix!r}, {fetch!r}.'
        )
    if prefix in _SCHEMES and not force:
        raise CheckpointError(f"The scheme {prefix!r} is already registered. Pass force=True to replace it.")
    _SCHEMES[prefix] = lambda request: _follow(request, fetch(request.source))
    return fetch


def is_local(source: Location) -> bool:
    return not isinstance(source, str) or not (_URL.match(source) or source.startswith(tuple(_SCHEMES)))


def is_fetched(source: Location) -> bool:
    """Whether a scheme answers for this source, so that it is no folder to look into."""
    return isinstance(source, str) and source.startswith(tuple(_SCHEMES)) and not source.startswith("file://")


def locate(source: Location, checksum: str | None = None, *, whole_run: bool = False) -> Found:
    """Fetch what is not here yet. The checksum only decides whether a download is kept.

    With `whole_run`, a folder that has an optimizer's file and the like beside the weights gives those too.
    """
    if not isinstance(source, (str, os.PathLike)) or not os.fspath(source):
        raise CheckpointError(f"The source must be a path or a URL, not {source!r:.100}.")
    Checksum.expected(checksum)
    try:
        return _follow(_SourceRequest("", checksum, whole_run), source)
    except CheckpointError:
        raise
    except Exception as error:  # each store's client has errors of its own
        kind = CheckpointNotFoundError if isinstance(error, FileNotFoundError) else CheckpointError
        raise kind(f"Cannot get {redact(source)}: {type(error).__name__}: {error}") from safe_cause(error)


def _follow(request: _SourceRequest, answer: Location | bytes) -> Found:
    if isinstance(answer, bytes):
        key, label = hashlib.sha256(answer).hexdigest(), redact(request.source)
        return {SINGLE: cached(key, label, request.checksum, lambda file: file.write(answer))}
    if is_local(answer):
        return _local(request, answer)
    if request.aliases > _MOST_ALIASES:
        raise CheckpointError(f"The names that lead to {redact(answer)} go round in a circle.")
    request = replace(request, source=str(answer), aliases=request.aliases + 1)
    prefix = max(filter(request.source.startswith, _SCHEMES), key=len, default=None)
    return _SCHEMES[prefix](request) if prefix else _fsspec(request)


def _folder(request: _SourceRequest, label: object, has: Callable[[str], bool], get: Callable[[str], Path]) -> Files:
    """Beside DeepSpeed's files, the Trainer may have put 16-bit weights. Those are what `from_pretrained` takes."""
    has = cache(has)
    is_run, has_weights = request.whole_run and is_training_folder(has), any(map(has, MAIN_FILES))
    if (request.whole_run or not has_weights) and (
        main := deepspeed.model_file(label, has, get, is_sure=not has_weights)
    ):
        others = training_files(label, lambda name: name not in WEIGHTS_FILES and has(name), get) if is_run else {}
        return deepspeed.deepspeed_files(label, main, has, get) | others
    return (training_files if is_run else files_in)(label, has, get)


def _local(request: _SourceRequest, location: Location) -> Found:
    path = Path(location).expanduser().absolute()
    if path.is_file():
        beside = path.parent.joinpath
        return files_beside(path, beside) | config_beside(path.name, lambda name: beside(name).is_file(), beside)
    if not path.is_dir():
        raise CheckpointNotFoundError(f"{path} does not exist, or is neither a file nor a folder.")
    if is_checkpoint(path):
        return str(path)
    return _folder(request, path, lambda name: (path / name).is_file(), lambda name: path / name)


def _http(request: _SourceRequest) -> Found:
    main = download(request.source, request.checksum)
    return files_beside(main, lambda name: download(urljoin(request.source, quote(name)), None))


def _fsspec(request: _SourceRequest) -> Found:
    import fsspec

    label = redact(request.source)
    if not set(label.partition("://")[0].split("::")) <= set(fsspec.available_protocols()) | set(fsspec.registry):
        raise CheckpointError(
            f"{label} has an unknown scheme. Known are {', '.join(sorted(_SCHEMES))}, and fsspec's "
            f"{', '.join(sorted(fsspec.available_protocols()))}. Add your own with register_scheme."
        )
    store, root = fsspec.core.url_to_fs(request.source, skip_instance_cache=True)  # a kept one has old listings

    def get(path: str, checksum: str | None = None) -> Path:
        def write(file: IO[bytes]) -> None:
            with store.open(path, "rb") as remote:
                copy(remote.read, file, store.size(path), path)

        return cached(f"{request.source} {path} {store.ukey(path)}", path, checksum, write)

    if store.isfile(root):
        return files_beside(get(root, request.checksum), lambda name: get(f"{posixpath.dirname(root)}/{name}"))

    @cache
    def listing(folder: str) -> dict[str, bool]:
        """Whether each name in it is a folder. Unlike `isfile`, a listing reports failures."""
        parent, base = posixpath.split(folder)
        if folder and not listing(parent).get(base):
            return {}
        found = store.ls(posixpath.join(root, folder) if folder else root, detail=True)
        return {posixpath.basename(each["name"].rstrip("/")): each["type"] == "directory" for each in found}

    def has(name: str) -> bool:
        folder, base = posixpath.split(name)
        return listing(folder).get(base) is False

    if listing("") and is_checkpoint(request.source):
        return request.source
    return _folder(request, label, has, lambda name: get(f"{root.rstrip('/')}/{name}"))


def _hub(request: _SourceRequest) -> Found:
    """Through the user's huggingface_hub, for its cache, tokens, mirrors and offline mode."""
    from huggingface_hub import errors, hf_hub_download

    match = re.fullmatch(r"hf://(?:(dataset|space)s/)?([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?/?(.*)", request.source)
    if not match:
        raise CheckpointError(f"{request.source} is not of the form hf://owner/model[@revision][/file].")
    kind, repository, revision, path = match.groups()

    def get(*parts: str) -> Path:
        try:
            return Path(hf_hub_download(repository, posixpath.join(*parts), repo_type=kind, revision=revision))
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            message = f"{request.source} does not exist, or needs a login: {error}"
            raise CheckpointNotFoundError(message) from safe_cause(error)

    def has(*parts: str) -> bool:
        try:
            return bool(get(*parts))
        except errors.EntryNotFoundError:
            return False

    if path and has(path):
        return files_beside(get(path), lambda name: get(posixpath.dirname(path), name))
    return _folder(request, request.source, lambda name: has(path, name), lambda name: get(path, name))


def _torchvision(request: _SourceRequest) -> Found:
    from torchvision.models import get_model_weights

    model, _, version = request.source.removeprefix("torchvision://").partition(".")
    versions = get_model_weights(model).__members__
    # DEFAULT changes between releases, and recipes that name no version were made with the first.
    version = version.upper() or ("IMAGENET1K_V1" if "IMAGENET1K_V1" in versions else "DEFAULT")
    if version not in versions:
        raise CheckpointNotFoundError(f"torchvision's {model} has no weights {version}, only {', '.join(versions)}.")
    return _follow(request, versions[version].url)


_SCHEMES: dict[str, Callable[[_SourceRequest], Found]] = {
    "file://": lambda request: _local(request, request.source.removeprefix("file://")),
    "hf://": _hub,
    "http://": _http,
    "https://": _http,
    "torchvision://": _torchvision,
}
