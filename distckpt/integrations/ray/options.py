"""From Ray's RunConfig and the user's options to the arguments of a manager."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qs, urlsplit

import distckpt
from distckpt.extend import public_url

RUN_FOLDER = "distckpt"  # in the folder of Ray's run


@dataclass(frozen=True)
class RunSetup:
    directory: str
    options: dict[str, Any]  # for the manager
    shared: str  # the run folder in Ray's storage: the directory, or else the mirror
    prunes_rays_list: bool  # Ray would keep everything, and the user has said what to keep

    @property
    def has_local_disks(self) -> bool:
        return self.directory != self.shared


def set_up(config: Any, storage: Any, given: Mapping[str, Any]) -> RunSetup:
    """`config` is the RunConfig, and `storage` its StorageContext."""
    options = dict(given)
    if options.pop("process_group", None) is not None:
        raise distckpt.InvalidArgumentError("all workers must report each checkpoint to Ray: leave process_group out")

    directory = shared = f"{_location(config, storage)}/{RUN_FOLDER}"
    if (local := options.pop("directory", None)) is not None:
        if options.get("mirror") is not None:
            raise distckpt.InvalidArgumentError(
                "with a directory, the mirror is the run's storage, where Ray looks for checkpoints: "
                "leave mirror out, and name that place in RunConfig(storage_path=...)"
            )
        directory, options["mirror"] = _folder_of_run(local, config), shared
    elif options.get("mirror") is not None:
        options["mirror"] = _folder_of_run(options["mirror"], config)

    rules = config.checkpoint_config
    shares_files = directory == shared and storage.storage_filesystem.type_name == "local"
    options.setdefault("keep", _default_keep(rules, shares_files))
    return RunSetup(directory, options, shared, given.get("keep") is not None and rules.num_to_keep is None)


def _folder_of_run(parent: str | os.PathLike[str], config: Any) -> str:
    """One training function serves many runs, as under Tune, and none may resume another's checkpoints."""
    return os.path.join(parent, config.name)


def _location(config: Any, storage: Any) -> str:
    """The folder of Ray's run, as a path or an fsspec URL."""
    if storage.storage_filesystem.type_name == "local":
        return str(storage.experiment_fs_path)
    url = urlsplit(config.storage_path)
    if config.storage_filesystem is not None or url.password or parse_qs(url.query).keys() - {"region"}:
        raise distckpt.InvalidArgumentError(
            f"distckpt would not reach {public_url(config.storage_path)} as Ray does, since it cannot use a "
            "storage_filesystem or the options in a URL. Give storage_path a plain URL, and set the endpoint and "
            "the credentials in the workers' environment, as with AWS_ENDPOINT_URL"
        )
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}/{config.name}"


def _default_keep(rules: Any, shares_files: bool) -> distckpt.Keep:
    """Ray's own rule where that takes no more room. Elsewhere only the last and the best: Ray has the history."""
    metric = rules.checkpoint_score_attribute
    ranking = {"metric": metric, "mode": rules.checkpoint_score_order} if metric else {}
    if not shares_files:
        return distckpt.Keep(last=2, best=(rules.num_to_keep or 1) if metric else None, **ranking)
    return distckpt.Keep(best=rules.num_to_keep, **ranking) if metric else distckpt.Keep(last=rules.num_to_keep)
