"""The models of sentence-transformers: a chain of modules, of which each has a folder and a config."""

import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from distckpt.errors import CheckpointError
from distckpt.libraries.bare import class_before_fsdp2, is_instance
from distckpt.libraries.base import Inside, Library, ModelDescription
from distckpt.libraries.folders import ModelFolder, SavedModel
from distckpt.redaction import redact, redact_values

_MODEL = "sentence_transformers.base.model.BaseModel"  # of SentenceTransformer, CrossEncoder and SparseEncoder
_TRANSFORMER = "sentence_transformers.base.modules.transformer.Transformer"
_INPUT_MODULE = "sentence_transformers.base.modules.input_module.InputModule"
_TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "pad_token", "chat_template")


@dataclass(frozen=True)
class TokenizerOrigin:
    """Enough to load a tokenizer again, and to tell whether it is the same. Its files are too large for a manifest."""

    name: str
    settings: dict[str, Any]
    identity: list[Any]


@dataclass(frozen=True)
class ChainDescription(ModelDescription):
    configs: dict[str, Any] = field(default_factory=dict)  # by file
    folders: dict[str, str] = field(default_factory=dict)  # by the path of each module after the first
    transformer: str = ""  # the path of the transformers model, whose files lie in the folder itself
    tokenizer: TokenizerOrigin | None = None


class SentenceTransformers(Library):
    name = "sentence_transformers"
    classes = (_MODEL,)
    description = ChainDescription
    has_parts = True

    def is_model(self, module: nn.Module) -> bool:
        return is_instance(module, _MODEL)

    def configs(self, model: Any) -> list[Any]:
        settings = _settings_of(getattr(model[0], "tokenizer", None))
        return [model._get_model_config(), *(module.get_config_dict() for module in model), settings]

    def describe(self, model: Any, inside: Inside) -> ModelDescription:
        configs = {"config_sentence_transformers.json": model._get_model_config()}
        listed, folders = [], {}
        for index, (name, module) in enumerate(model._modules.items()):
            cls = class_before_fsdp2(type(module))
            is_plain = cls.__module__.startswith("sentence_transformers.") and not is_instance(module, _INPUT_MODULE)
            if not (is_plain if index else f"{cls.__module__}.{cls.__name__}" == _TRANSFORMER):
                raise ValueError(f"only its module {cls.__name__} itself can write its files")
            folder = f"{index}_{cls.__name__}" if index else ""
            listed.append({"idx": index, "name": name, "path": folder, "type": f"{cls.__module__}.{cls.__name__}"})
            if keywords := (model.module_kwargs or {}).get(name):
                listed[-1]["kwargs"] = keywords
            configs[f"{folder}/{module.config_file_name}".lstrip("/")] = module.get_config_dict()
            if index:
                folders[f"{name}."] = folder
        processor, tokenizer = model[0].processor, model[0].tokenizer
        origin = redact(getattr(tokenizer or processor, "name_or_path", None) or model[0].config.name_or_path)
        return ChainDescription(
            configs=redact_values(configs | {"modules.json": listed}),
            folders=folders,
            transformer=f"{listed[0]['name']}.model.",
            tokenizer=TokenizerOrigin(origin, _settings_of(tokenizer), _identity_of(tokenizer)),
        )

    def lay_out(self, description: Any, saved: SavedModel) -> ModelFolder:
        if description.problem:
            raise CheckpointError(
                f"this model cannot be exported ({description.problem}): resume it, and call its save_pretrained"
            )
        transformer, weight_files = saved.part(description.transformer), {}
        for path, folder in description.folders.items():
            if missing := [name for name in saved.left_out if name.startswith(path)]:
                raise CheckpointError(
                    f"Trainable left {missing[0]} out of the checkpoint: resume the model, and call its save_pretrained"
                )
            if state := {name.removeprefix(path): each for name, each in saved.state.items() if name.startswith(path)}:
                weight_files[f"{folder}/model.safetensors"] = state
        return replace(
            transformer,
            weight_files=transformer.weight_files | weight_files,
            configs=transformer.configs | description.configs,
            tokenizer=partial(_tokenizer_files, description.tokenizer),
        )


def _settings_of(tokenizer: Any) -> dict[str, Any]:
    return {} if tokenizer is None else {name: getattr(tokenizer, name) for name in _TOKENIZER_SETTINGS}


def _identity_of(tokenizer: Any) -> list[Any]:
    """Added tokens change it, and so does `do_lower_case`."""
    return [] if tokenizer is None else [len(tokenizer), tokenizer.get_added_vocab(), tokenizer.encode("One Ä, 23.")]


def _tokenizer_files(origin: TokenizerOrigin) -> dict[str, bytes]:
    """From where the model came from, if that is still on this machine."""
    problem = f"the run lacks the model's tokenizer, and {origin.name!r}"
    remedy = "call distckpt.publish.keep_tokenizer(run_folder, model.processor), and export again"
    try:
        from transformers import AutoProcessor

        load: Any = AutoProcessor.from_pretrained
        processor = load(origin.name, local_files_only=True, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        raise CheckpointError(f"{problem} cannot be loaded on this machine: {remedy}") from error
    if origin.identity:
        tokenizer = getattr(processor, "tokenizer", processor)
        if _identity_of(tokenizer) != origin.identity:
            raise CheckpointError(f"{problem} has another: {remedy}")
        for name in origin.settings.keys() & _TOKENIZER_SETTINGS:
            setattr(tokenizer, name, origin.settings[name])
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
