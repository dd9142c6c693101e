"""A marked credential in each place where users keep one, a run's whole life, and a search of all that comes out."""

import functools
import http.server
import json
import logging
import threading
import traceback

import pytest
import torch
from omegaconf import OmegaConf

import distckpt
from distckpt import cli
from distckpt.publish import export
from tests.state.common import read, resume, save
from tests.support.ranks import run_ranks

MARK = "mArk3d"


def marked(place):
    return f"{MARK}{place}0123456789"


def leaks_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path) for path in files if any(MARK.encode(code) in path.read_bytes() for code in ("utf8", "utf-16le"))]


@pytest.fixture
def served(tmp_path):
    """The host of a server that has `base.pth`."""
    (tmp_path / "served").mkdir()
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "served/base.pth")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_no_credential_comes_out_of_a_whole_life(tmp_path, served, monkeypatch, caplog, capsys):
    caplog.set_level(logging.DEBUG, "distckpt")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("WANDB_API_KEY", marked("wandb"))
    home, run, events, errors = tmp_path / "runs/a", tmp_path / "runs/a/checkpoints", [], []
    home.mkdir(parents=True)
    (home / "secrets.yaml").write_text(f"service: {marked('file')}\n")
    (home / "config.yaml").write_text(f"lr: 0.1\nhf_token: {marked('yaml')}\n")
    (home / "args.json").write_text(json.dumps({"data": f"https://me:{marked('json')}@host/data", "lr": 0.1}))
    (home / "train.py").write_text(f"login(token='{marked('script')}')\n")
    (home / "train.log").write_text(f"train.py --api-key {marked('flag')}\nwandb has {marked('wandb')}\n", "utf-16")

    def attempt(number):
        monkeypatch.setenv("LOGIN", marked(f"variable{number}"))
        config = OmegaConf.create({"login": "${oc.env:LOGIN}", "header": "as ${login}", "lr": 0.1})
        model = torch.nn.Linear(2, 2)
        distckpt.load_weights(model, f"http://{marked('name')}@{served}/base.pth?signature={marked('query')}")
        mirror = f"memory://me:{marked('mirror')}@{tmp_path.name}/run"
        state = {"model": model, "config": config}
        with distckpt.CheckpointManager(run, state, mirror=mirror, on_event=events.append) as manager:
            assert manager.resume() == number
            assert config.header == f"as {marked(f'variable{number}')}"
            if number == 0:
                manager.load(f"http://me:{marked('password')}@{served}/base.pth", skip=["config"])
            manager.save(number + 1, metrics={"loss": 1.0})
            manager.wait()
            if number == 0:
                raise RuntimeError(f"https://{marked('crash')}@host refused {marked('wandb')}")

    with pytest.raises(RuntimeError, match="refused"):
        attempt(0)
    attempt(1)
    for source in [f"http://{marked('lost')}@{served}/lost.pth?sig={marked('lost')}", f"s3:/me:{marked('path')}@b/r"]:
        with pytest.raises(distckpt.CheckpointError) as caught:
            distckpt.load_weights(torch.nn.Linear(2, 2), source)
        errors += traceback.format_exception(caught.value)
        assert cli.run(["show", source]) == 1

    assert cli.run(["report", str(run)]) == 0
    assert cli.run(["report", str(run), "--json"]) == 0
    assert cli.run(["show", str(run)]) == 0
    assert cli.run(["export", str(run), str(tmp_path / "out/model")]) == 0
    assert cli.run(["gather", str(tmp_path / "runs"), str(tmp_path / "out/zoo"), "--metric", "loss"]) == 0

    printed = "".join(capsys.readouterr())
    assert "refused" in printed
    for text in (printed, caplog.text, repr(events), "".join(errors)):
        assert text and MARK not in text
    assert leaks_in(run) == leaks_in(tmp_path / "out") == []
    assert (tmp_path / "out/zoo/a/config.yaml").read_text() == "lr: 0.1\nhf_token: REDACTED\n"
    assert json.loads((tmp_path / "out/zoo/a/args.json").read_text()) == {"data": "https://host/data", "lr": 0.1}


def test_a_value_that_the_user_puts_into_the_state_is_saved_as_it_is_but_not_shown(tmp_path, capsys):
    save(tmp_path, {"notes": {"hf_token": marked("own"), "config": OmegaConf.create({"hf_token": marked("own")})}})
    notes = read(tmp_path, "notes")
    assert notes["hf_token"] == notes["config"].hf_token == marked("own")
    assert cli.run(["show", str(tmp_path)]) == cli.run(["show", str(tmp_path), "--json"]) == 0
    printed = capsys.readouterr().out
    assert "hf_token" in printed and MARK not in printed


def test_a_config_keeps_the_names_of_variables_and_the_values_that_are_no_secret(tmp_path, monkeypatch):
    for name, value in {"LOGIN": marked("old"), "DATA": "/data/sets", "BETA": "0.99999999"}.items():
        monkeypatch.setenv(name, value)
    OmegaConf.register_resolver("vault", lambda: marked("vault"), replace=True, use_cache=True)
    part = {"url": "db://me:${oc.env:LOGIN}@host", "path": "${root}/a", "beta": "${oc.decode:${oc.env:BETA}}"}
    config = OmegaConf.create({"root": "${oc.env:DATA}", "part": part, "api_key": "${vault:}"})
    assert config.api_key == marked("vault")
    save(tmp_path, {"config": config, "notes": {"part": config.part}})
    assert leaks_in(tmp_path) == []

    monkeypatch.setenv("LOGIN", "new")
    live = OmegaConf.create({"root": "", "part": {}, "api_key": "given on the command line"})
    resume(tmp_path, state := {"config": live, "notes": {}})
    expected = {"url": "db://me:new@host", "path": "/data/sets/a", "beta": 0.99999999}
    assert OmegaConf.to_container(state["notes"]["part"], resolve=True) == expected
    assert live.api_key == "given on the command line"


@pytest.mark.parametrize(
    "call", ["${never:}", "${oc.env:X,${never:}}", "${${name}:}", "${${oc.env:X,'never'}:}", "${oc.env:X,'}'}${never:}"]
)
def test_no_other_resolver_comes_back_with_a_variable(tmp_path, call):
    OmegaConf.register_resolver("never", lambda: marked("called"), replace=True)
    save(tmp_path, {"notes": {"config": OmegaConf.create({"name": "never", "password": call})}})
    assert OmegaConf.to_container(read(tmp_path, "notes")["config"]) == {"name": "never", "password": "???"}


@pytest.mark.slow
def test_a_models_config_loses_its_credentials_in_the_run_and_in_the_export(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    config.hub_token, config.source = marked("config"), f"https://me:{marked('url')}@host/model"
    save(tmp_path / "run", {"model": transformers.GPT2LMHeadModel(config)})
    export(tmp_path / "run", tmp_path / "out")
    assert leaks_in(tmp_path) == []
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.source == "https://host/model"


def train_on_from_a_url(rank, folder):
    from tests.integrations import trainers

    trainers.as_under_torchrun()
    url, options = f"memory://me:{marked('password')}@store/run", {"max_steps": 4, "hub_token": marked("hub")}
    trainers.crash_after(1, folder / "first", trainer_arguments={"checkpoint_options": {"mirror": url}}, **options)
    trainers.crash_after(3, folder / "second", resume=url, **options)
    trainers.trained(folder / "second", resume=url, callbacks=[seen := trainers.At()], **options)
    return seen.steps


@pytest.mark.slow
def test_the_trainer_knows_its_source_again_without_keeping_the_password(tmp_path):
    assert run_ranks(1, train_on_from_a_url, tmp_path) == [[4]]
    assert leaks_in(tmp_path) == []
