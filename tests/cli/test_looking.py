import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import distckpt
from tests.cli.conftest import flip, model_at, shard_of
from tests.support.ranks import run_ranks


def statuses(listing):
    return {each["step"]: "resume" if each["resume"] else each["status"] for each in listing["checkpoints"]}


def test_list_agrees_with_the_library(cli, run):
    listed = cli.json("list", run)["checkpoints"]
    assert [(each["step"], each["path"], each["nbytes"], each["world_size"]) for each in listed] == [
        (info.step, info.path, info.nbytes, 1) for info in distckpt.list_checkpoints(run)
    ]
    assert [each["metrics"]["loss"] for each in listed] == [0.9, 0.2, 0.5, "nan", 0.4]
    assert statuses(cli.json("list", run / "step-00000020")) == {20: "resume"}


def test_list_marks_what_is_incomplete_and_what_a_job_resumes(cli, run):
    shard_of(run, 50).unlink()
    (run / "step-00000040/manifest.json").unlink()
    (run / "step-00000010/manifest.json").write_text("")
    listing = cli.json("list", run)
    assert statuses(listing) == {20: "complete", 30: "resume", 50: "incomplete"}
    assert [each["status"] for each in listing["uncommitted"]] == ["unreadable", "incomplete"]
    result = cli("list", run)
    rows = {line.split()[0]: line for line in result.out.splitlines() if line.strip()}
    assert "resumes here" in rows["30"] and "incomplete" in rows["50"] and "incomplete" in rows["40"]
    assert "step-00000010/manifest.json" in result.err
    with distckpt.CheckpointManager(run, {"model": model_at(0)}) as manager:
        assert manager.resume() == 30


def test_list_follows_a_rollback(cli, run):
    with distckpt.CheckpointManager(run, {"model": model_at(0)}) as manager:
        manager.resume(step=30)
        manager.save(35)
    expected = {10: "complete", 20: "complete", 30: "complete", 40: "rolled back", 50: "rolled back", 35: "resume"}
    assert statuses(cli.json("list", run)) == expected


def test_list_names_the_runs_in_a_folder_of_runs(cli, run, tmp_path):
    shutil.copytree(run / "step-00000020", tmp_path / "sweep/lr=0.1/checkpoints/step-00000020")
    (tmp_path / "data/train").mkdir(parents=True)
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    found = [(each["path"], each["checkpoints"], each["step"]) for each in cli.json("list", tmp_path)["runs"]]
    assert found == [(str(run), 5, 50), (f"{tmp_path}/sweep/lr=0.1/checkpoints", 1, 20)]
    out = cli("list", tmp_path).out
    assert "lr=0.1/checkpoints" in out and "holds 2" in out
    assert "holds no checkpoint" in cli("list", tmp_path / "data").out


def test_several_nodes_folders_make_one_run(cli, nodes):
    assert statuses(cli.json("list", nodes[0])) == {10: "incomplete", 20: "incomplete"}
    assert statuses(cli.json("list", *nodes)) == {10: "complete", 20: "resume"}
    assert "missing" in cli("verify", nodes[0], status=1).out
    assert cli.json("verify", *nodes)["ok"]
    assert cli.json("show", *nodes)["world_size"] == 2
    sides = "--with-a", nodes[1], "--with-b", nodes[0], "--step", 10, "--step", 20
    assert [change["max_abs"] for change in cli.json("diff", *nodes, *sides)["changed"]] == [10]


def test_show_describes_a_checkpoint(cli, run):
    shown = cli.json("show", run, "--step", "best")
    assert (shown["format"], shown["step"]) == ("distckpt", 20)
    assert {each["name"] for each in shown["entries"]} == {"model", "optimizer", "progress", "rng"}
    assert {each["name"]: each["shape"] for each in shown["tensors"] if each["name"].startswith("model.")} == {
        f"model.{name}": list(tensor.shape) for name, tensor in model_at(0).state_dict().items()
    }
    assert (shown["values"]["optimizer.param_groups.0.lr"], shown["values"]["progress.worst"]) == (0.25, "inf")
    on_disk = {path.name: path.stat().st_size for path in (run / "step-00000020").glob("*.safetensors")}
    assert {each["name"]: each["nbytes"] for each in shown["files"]} == on_disk
    out = cli("show", run, "--entry", "progress").out
    assert "'first try'" in out and "weight" not in out


def test_show_gives_the_value_of_a_scalar(cli, tmp_path):
    state = {"best": torch.tensor(0.25), "seen": torch.tensor([2**60 + 1]), "many": torch.ones(1 << 17)}
    torch.save(state, tmp_path / "a.pth")
    with distckpt.CheckpointManager(tmp_path / "run", state) as manager:
        manager.save(1)
    for source in tmp_path / "a.pth", tmp_path / "run":
        values = {each["name"]: each["value"] for each in cli.json("show", source)["tensors"]}
        assert values.items() >= {"best": 0.25, "seen": 2**60 + 1, "many": None}.items()
        assert ["best", "float32", "[]", "4", "B", "0.25"] in map(str.split, cli("show", source).out.splitlines())
    shard = shard_of(tmp_path / "run", 1)
    flip(shard, shard.read_bytes().index(state["seen"].numpy().tobytes()))
    assert [each["value"] for each in cli.json("show", tmp_path / "run", "--entry", "best")["tensors"]] == [None]


def test_show_reads_other_formats_and_prints_their_names_as_text(cli, tmp_path):
    name, weight, loop = "[bold]x[/] :smile: \x1b]0;title\x07\u202e.weight", torch.ones(2, 3), []
    loop.append(loop)
    torch.save({"state_dict": {name: weight, "b.weight": weight}, "epoch": 7, "loop": loop}, path := tmp_path / "a.pth")
    shown = cli.json("show", path)
    assert [each["tied_to"] for each in shown["tensors"]] == [None, f"state_dict.{name}"]
    assert (shown["values"]["epoch"], shown["files"][0]["nbytes"]) == (7, path.stat().st_size)
    for text in cli("show", path).out, cli.error("show", tmp_path / name):
        assert r"[bold]x[/] :smile: \x1b]0;title\x07\u202e.weight" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize("harm", ["first bit", "last bit", "header", "cut", "missing", "manifest", "labels"])
def test_verify_names_the_damaged_file(cli, run, harm):
    cli("pin", run, "--step", 30)
    assert cli.json("verify", run)["ok"]
    file = run / f"step-00000030/{harm}.json" if harm in ("manifest", "labels") else shard_of(run, 30)
    if harm == "missing":
        file.unlink()
    elif harm == "cut":
        file.write_bytes(file.read_bytes()[:-1])
    else:
        data = 8 + int.from_bytes(file.read_bytes()[:8], "little")
        flip(file, {"first bit": data, "header": data - 1}.get(harm, -1))
    assert [each["file"] for each in cli.json("verify", run, status=1)["damaged"]] == [str(file)]
    assert str(file) in cli("verify", run, status=1).out
    cli("verify", run, "--step", 20)


def test_verify_reads_to_the_end_of_a_large_shard(cli, tmp_path):
    with distckpt.CheckpointManager(tmp_path, {"x": torch.zeros(140_000_001, dtype=torch.uint8)}) as manager:
        manager.save(1)
    assert cli.json("verify", tmp_path)["checkpoints"][0]["nbytes"] > 140_000_000
    with shard_of(tmp_path, 1).open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\xa5")
    cli("verify", tmp_path, status=1)


def test_verify_does_not_take_a_running_jobs_pruning_for_damage(cli, run, monkeypatch):
    from distckpt.storage.local import LocalStorage

    def prune_first(self, name, **options):
        if name.endswith(".safetensors"):
            for file in (run / "step-00000010").iterdir():
                file.unlink()
        return real(self, name, **options)

    real = LocalStorage.open
    monkeypatch.setattr(LocalStorage, "open", prune_first)
    assert [each["status"] for each in cli.json("verify", run)["checkpoints"]] == ["removed meanwhile"] + ["ok"] * 4


def _save_nan_on_rank_1(rank, folder):
    values = torch.tensor([1.0, torch.nan, -torch.inf, torch.nan] if rank else [0.0] * 4, dtype=torch.bfloat16)
    large = torch.full([9], 60000, dtype=torch.float16)
    with distckpt.CheckpointManager(folder, {"own": distckpt.PerRank(values), "large": large}) as manager:
        manager.save(1)


def test_finite_finds_what_only_one_rank_holds(cli, tmp_path, run):
    cli("verify", run, "--finite", "--step", 50)
    run_ranks(2, _save_nan_on_rank_1, folder := tmp_path / "nan")
    cli("verify", folder)
    (found,) = cli.json("verify", folder, "--finite", status=1)["non_finite"]
    assert (found["nan"], found["inf"]) == (2, 1) and "own" in found["tensor"] and "rank 1" in found["tensor"]


def test_diff_sorts_the_differences(cli, tmp_path):
    same = {"n.nan": torch.tensor([torch.nan, torch.inf]), "n.flag": torch.tensor([True])}
    a = {"gone": torch.ones(1), "shape": torch.ones(2), "type": torch.ones(2), "int": torch.tensor(2**60)}
    b = {"new": torch.ones(1), "shape": torch.ones(3), "type": torch.ones(2).half(), "int": torch.tensor(2**60 + 1)}
    a |= {"moved": torch.tensor([3.0, 4.0]), "broke": torch.ones(2)}
    b |= {"moved": torch.tensor([3.0, 1.5]), "broke": torch.tensor([1, torch.nan])}
    torch.save({"model": a | same}, tmp_path / "a.pth")
    safetensors.torch.save_file(b | same, tmp_path / "b.safetensors")
    found = cli.json("diff", tmp_path / "a.pth", tmp_path / "b.safetensors")
    names = {kind: [each["name"] for each in found[kind]] for kind in found if kind != "equal"}
    assert names == {
        "added": ["new"],
        "removed": ["gone"],
        "reshaped": ["shape"],
        "retyped": ["type"],
        "changed": ["broke", "moved", "int"],
        "tied": [],
    }
    assert found["changed"][1] == {"name": "moved", "max_abs": 2.5, "relative": 0.5, "values": 1}
    out = cli("diff", tmp_path / "a.pth", tmp_path / "b.safetensors", "--top", 1).out
    assert "broke" in out and " moved" not in out and "3 changed, 3 equal" in out


@pytest.mark.parametrize("options", [(), ("--all",)])
def test_diff_knows_a_tied_weight_that_one_side_stores_once(cli, tmp_path, options):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(5, 3), "head": torch.nn.Linear(3, 5)})
    model.head.weight = model.embed.weight
    with distckpt.CheckpointManager(run := tmp_path / "run", {"model": model}) as manager:
        manager.save(1)
    (folder := tmp_path / "pretrained").mkdir()  # as `save_pretrained` writes it, and without the bias
    safetensors.torch.save_file({"embed.weight": model.embed.weight}, folder / "model.safetensors", {"format": "pt"})
    prefix = "model." if options else ""
    for sides, side, lacking in ((run, folder), "b", "removed"), ((folder, run), "a", "added"):
        found = cli.json("diff", *sides, *options)
        assert [each["name"] for each in found[lacking] if "rng" not in each["name"]] == [f"{prefix}head.bias"]
        assert found["tied"] == [{"name": f"{prefix}head.weight", "to": f"{prefix}embed.weight", "once_in": side}]
        assert (found["equal"], found["changed"]) == (2, [])


@pytest.mark.parametrize("keys", [("model", "optimizer"), ("model_state_dict", "optimizer_state_dict")])
def test_diff_confirms_a_migration_from_torch_save(cli, tmp_path, keys):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        groups = [{"params": [model[1].weight, model[0].weight]}, {"params": [model[0].bias, model[1].bias]}]
        return model, torch.optim.Adam(groups)

    model, optimizer = build()
    model(torch.randn(2, 3)).square().sum().backward()
    optimizer.step()
    old = {keys[0]: {f"module.{name}": t for name, t in model.state_dict().items()}, keys[1]: optimizer.state_dict()}
    torch.save(old, file := tmp_path / "old.pt")
    state = dict(zip(("model", "optimizer"), build(), strict=True))
    with distckpt.CheckpointManager(run := tmp_path / "run", state) as manager:
        manager.load(file, rename=dict(zip(state, keys, strict=True)))
        manager.save(1)
        state["optimizer"].state[state["model"][0].weight]["exp_avg"] += 1
        manager.save(2)
    assert cli("diff", run, file, "--all", "--step", 1).out == "16 equal\n"
    assert cli("diff", file, run, "--all", "--step", 1).out == "16 equal\n"
    assert [each["name"] for each in cli.json("diff", run, file, "--all")["changed"]] == [
        "optimizer.state.0.weight.exp_avg"
    ]


def test_diff_between_steps(cli, run):
    for options, name in [((), "1.bias"), (("--all",), "model.1.bias")]:
        found = cli.json("diff", run, run, "--step", "best", "--step", 50, *options)
        assert [(change["name"], change["max_abs"]) for change in found["changed"]] == [(name, 30)]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("list {run}/typo", 1, "does not exist"),
        ("list {run}/step-00000010/manifest.json", 1, "manifest.json"),
        ("verify {run}/..", 1, "holds no distckpt checkpoint"),
        ("show {run} --step 11", 1, "10, 20, 30"),
        ("show {run} --entry nothing", 1, "progress"),
        ("show {run} --step newest", 2, "--step"),
        ("pin {run} --metric acc", 1, "--mode"),
        ("pin {run} --metric lose --mode min", 1, "acc, loss"),
        ("prune {run}", 2, "--last"),
        ("prune {run} --last 0", 2, "--last"),
        ("request pause {run}", 2, "save"),
        ("request stop {run}/typo", 1, "does not exist"),
        ("lists", 2, "lists"),
    ],
)
def test_a_mistake_gets_one_line(cli, run, arguments, status, message):
    assert message in cli.error(*(part.format(run=run) for part in arguments.split()), status=status)


def test_housekeeping_does_not_import_torch(run, tmp_path):
    commands = ["--help", "export --help", "list run", "verify run", "pin run --step best", "unpin run"]
    commands += ["copy run other", "request save run", "prune run --last 1", "report run"]
    script = (
        "import json, sys; from distckpt.cli import run\n"
        "statuses = [run(command.split()) for command in sys.argv[1:]]\n"
        "print(json.dumps([statuses, 'torch' in sys.modules]))"
    )
    done = subprocess.run([sys.executable, "-c", script, *commands], cwd=tmp_path, capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [[0] * len(commands), False], done.stderr


def test_a_terminal_gets_a_progress_bar(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "distckpt", "verify", run, "--step", "10", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.write(theirs, b"end")
    assert json.loads(done.stdout)["ok"] and b"step 10" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


def test_the_module_runs_as_a_program(tmp_path):
    done = subprocess.run([sys.executable, "-m", "distckpt", "list", tmp_path / "no"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, f"error: {tmp_path / 'no'} does not exist\n")
