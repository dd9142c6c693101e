import hashlib
import json

import pytest
import safetensors.torch
import torch

from distckpt import CheckpointError
from distckpt.publish import gather
from tests.publish.test_export import contents
from tests.publish.test_openmmlab_logs import text, train, val


def work_folder(folder, scores, saved=None):
    """A run of mmcv's, in which each checkpoint's weight is its epoch."""
    folder.mkdir(parents=True)
    lines = [line for epoch, each in enumerate(scores, 1) for line in (train(epoch, 100 * epoch), val(epoch, **each))]
    (folder / "20240101_000000.log.json").write_text(text(*lines))
    (folder / "config.py").write_text("lr = 0.02\n")
    for epoch in range(1, len(scores) + 1) if saved is None else saved:
        save(folder / f"epoch_{epoch}.pth", epoch)
    return folder


def save(path, value):
    torch.save({"state_dict": {"fc.weight": torch.tensor([float(value)])}, "meta": {"epoch": value}}, path)


def published(out, model):
    return safetensors.torch.load_file(out / model.file)["fc.weight"].item()


def test_each_runs_best_checkpoint_is_published_with_its_config_and_logs(tmp_path):
    run = work_folder(tmp_path / "runs/det/r50", [{"mAP": 0.2}, {"mAP": 0.4, "AR": 0.5}, {"mAP": 0.3}])
    (run / "20240102_000000.log.json").write_text(text(train(4, 50), val(4, mAP=float("nan"))))
    (model,) = gather(tmp_path / "runs", out := tmp_path / "out", "mAP").models
    sha256 = hashlib.sha256((out / model.file).read_bytes()).hexdigest()
    copied = [f"det/r50/{name}" for name in ("20240101_000000.log.json", "20240102_000000.log.json", "config.py")]
    assert json.loads((out / "model_info.json").read_text())["models"] == [
        {
            "run": "det/r50",
            "epoch": 2,
            "results": {"mAP": 0.4, "AR": 0.5},
            "ranked_by": {"mAP": "max"},
            "memory": 300,
            "file": f"det/r50/r50-{sha256[:8]}.safetensors",
            "sha256": sha256,
            "copied": copied,
        }
    ]
    assert published(out, model) == 2
    assert all((out / name).read_bytes() == (tmp_path / "runs" / name).read_bytes() for name in copied)


@pytest.mark.parametrize(
    ("metric", "mode", "epoch"),
    [
        ("acc", None, 2),
        ("acc", "min", 1),
        ("val_loss", None, 4),
        (["acc", "val_loss"], None, 4),
        (["acc", "val_loss"], "max", 3),
        (["acc", "val_loss"], ["max", "min"], 4),
        (["acc", "absent"], "max", 2),
    ],
)
def test_the_first_metric_decides_and_the_others_break_ties(tmp_path, metric, mode, epoch):
    scores = [{"acc": 1, "val_loss": 5}, {"acc": 2}, {"acc": 2, "val_loss": 4}, {"acc": 2, "val_loss": 3}]
    (model,) = gather(work_folder(tmp_path / "run", scores), tmp_path / "out", metric, mode=mode).models
    assert (model.run, model.number, published(tmp_path / "out", model)) == ("run", epoch, epoch)


def test_runs_that_cannot_be_published_are_skipped_with_the_reason(tmp_path):
    work_folder(tmp_path / "runs/good", [{"mAP": 0.1}])
    work_folder(tmp_path / "runs/pruned", [{"mAP": 0.9}, {"mAP": 0.1}], saved=[2])
    work_folder(tmp_path / "runs/unscored", [{"acc": 0.9}])
    work_folder(tmp_path / "runs/ambiguous", [{"coco/mAP": 0.9, "lvis/mAP": 0.3}])
    torn = work_folder(tmp_path / "runs/torn", [{"mAP": 0.9}]) / "epoch_1.pth"
    torn.write_bytes(torn.read_bytes()[:200])
    (tmp_path / "runs/good/loop").symlink_to(tmp_path / "runs")
    gathered = gather(tmp_path / "runs", tmp_path / "out", "mAP")
    assert [model.run for model in gathered.models] == ["good"]
    reasons = {
        "ambiguous": "lvis/mAP",
        "pruned": "epoch 1, is absent",
        "torn": "epoch_1.pth",
        "unscored": "metrics: acc",
    }
    assert list(gathered.skipped) == list(reasons)
    assert all(reason in gathered.skipped[run] for run, reason in reasons.items())
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"good", "model_info.json"}
    assert str(tmp_path) not in (tmp_path / "out/model_info.json").read_text()


def test_gathering_again_replaces_only_what_gather_wrote(tmp_path):
    run = work_folder(tmp_path / "a", [{"mAP": 0.1}])
    gather(tmp_path, out := tmp_path / "zoo", "mAP")
    (run / "config.py").write_text("lr = 0.01\n")
    gathered = gather(tmp_path, out, "mAP")
    assert (len(gathered.models), gathered.skipped) == (1, {})
    assert (out / "a/config.py").read_text() == "lr = 0.01\n"

    (run / "notes.yaml").write_text("theirs")
    (out / "a/notes.yaml").write_text("mine")
    before = contents(out)
    with pytest.raises(CheckpointError, match=r"notes\.yaml is in the way"):
        gather(tmp_path, out, "mAP")
    assert contents(out) == before


def test_nothing_is_written_without_a_model(tmp_path):
    with pytest.raises(CheckpointError, match="holds no distckpt run"):
        gather(tmp_path, tmp_path / "out", "mAP")
    work_folder(tmp_path / "a", [{"acc": 0.1}])
    assert gather(tmp_path, tmp_path / "out", "mAP").models == []
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


@pytest.mark.parametrize("unit", ["epoch", "iter"])
def test_a_resumed_run_of_mmengine(tmp_path, unit):
    run = tmp_path / "runs/toy"
    for start, scores in {"20240101_000000": {1: 0.1, 2: 0.9}, "20240102_000000": {2: 0.5, 3: 0.4}}.items():
        (run / start / "vis_data").mkdir(parents=True)
        (run / start / f"{start}.log").write_text("for people")
        lines = []
        for number, score in scores.items():
            lines += [{"lr": 1, "epoch": 1, "iter": 1, unit: number, "memory": 70, "step": 7}]
            lines += [{"coco/bbox_mAP": score, "time": 0.1, "step": number}]
        (run / start / "vis_data/scalars.json").write_text(text(*lines))
    save(run / f"best_coco_bbox_mAP_{unit}_2.pth", 2)
    save(run / f"{unit}_3.pth", 3)
    gathered = gather(tmp_path / "runs", tmp_path / "out", "bbox_mAP", format="pth")
    (model,) = gathered.models
    assert (model.unit, model.number, model.results, model.memory) == (unit, 2, {"coco/bbox_mAP": 0.5}, 70)
    assert torch.load(tmp_path / "out" / model.file)["fc.weight"].item() == 2
    assert (len(model.copied), gathered.skipped) == (4, {})
