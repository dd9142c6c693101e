"""A run of a sentence-transformers model exports as a folder that gives the same embeddings."""

import json
import shutil

import pytest
import torch

from distckpt import CheckpointError
from distckpt.publish import export, keep_tokenizer
from tests.publish.test_pretrained import SMALL, save

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TEXTS = ["a b", "c a b c a b c a b c a b c new"]


@pytest.fixture
def base(tmp_path):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path / "base")
    BertModel(BertConfig(**SMALL)).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.fixture
def model(base):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    chain = [modules.Transformer(base), modules.Pooling(8, "cls"), modules.Dense(8, 4), modules.Normalize()]
    model = SentenceTransformer(modules=chain, prompts={"query": "b "}, default_prompt_name="query")
    for parameter in model.parameters():
        parameter.data.normal_()
    model.max_seq_length = 6
    return model


def assert_opens_as(folder, model):
    opened = type(model)(str(folder), local_files_only=True)
    assert torch.equal(opened.encode(TEXTS, convert_to_tensor=True), model.encode(TEXTS, convert_to_tensor=True))


def test_the_folder_is_that_of_save_pretrained(tmp_path, model):
    files = export(save(tmp_path / "run", model), out := tmp_path / "out")
    assert_opens_as(out, model)
    model.save_pretrained(str(expected := tmp_path / "expected"), create_model_card=False)
    names = {path.relative_to(expected) for path in expected.rglob("*") if path.is_file()}
    assert {file.relative_to(out) for file in files} == names
    for name in names:
        if name.suffix == ".json" and "tokenizer" not in name.name:
            assert json.loads((out / name).read_text()) == json.loads((expected / name).read_text()), name

    files = export(save(tmp_path / "plain", torch.nn.Linear(2, 2)), out)
    assert list(out.iterdir()) == files


def test_an_adapter_inside(tmp_path, model, base):
    from peft import LoraConfig

    from distckpt import Trainable

    model[0].model.load_state_dict(type(model[0].model).from_pretrained(base).state_dict())
    model.add_adapter(LoraConfig(target_modules=["query", "value"], init_lora_weights=False))
    export(save(tmp_path / "run", Trainable(model)), tmp_path / "out")
    assert_opens_as(tmp_path / "out", model)


@pytest.mark.parametrize("fate", ["gone", "changed"])
def test_a_tokenizer_that_cannot_be_found_again_must_be_kept(tmp_path, model, base, fate):
    shutil.rmtree(base) if fate == "gone" else model.tokenizer.add_tokens(["new"])
    with pytest.raises(CheckpointError, match="keep_tokenizer"):
        export(save(tmp_path / "run", model), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    keep_tokenizer(tmp_path / "run", model.processor)
    export(tmp_path / "run", tmp_path / "out")
    assert_opens_as(tmp_path / "out", model)


def test_a_cross_encoder(tmp_path, base):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(base, num_labels=2)
    export(save(tmp_path / "run", model), tmp_path / "out")
    assert (CrossEncoder(str(tmp_path / "out")).predict([TEXTS]) == model.predict([TEXTS])).all()


def test_a_module_with_files_of_its_own_is_refused(tmp_path, model):
    from sentence_transformers.sentence_transformer.modules import Router

    routed = type(model)(modules=[Router.for_query_document([model[0]], [model[0]]), model[1]])
    with pytest.raises(CheckpointError, match=r"Router.*save_pretrained"):
        export(save(tmp_path / "run", routed), tmp_path / "out")
