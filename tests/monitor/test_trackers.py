"""Stats in the real TensorBoard, read back by its own reader."""

import pytest

from tests.support.faults import Job

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def scalars_in(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_a_summary_writer_takes_them(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with Job(tmp_path / "run") as job, SummaryWriter(tmp_path / "board") as writer:
        job.resume()
        for step in (1, 2):
            job.put(step, blocking=True)
            for name, value in (stats := job.stats()).items():
                writer.add_scalar(name, value, step)
    scalars = scalars_in(tmp_path / "board")
    assert scalars["durable_step"] == [(1, 1), (2, 2)]
    assert {name: values[-1][1] for name, values in scalars.items()} == pytest.approx(stats)


def test_lightning_logs_them_when_they_change(tmp_path):
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    from tests.integrations.modules import Net, trainer_for

    for version, (epochs, resume) in enumerate([(2, None), (3, tmp_path / "run/step=12.ckpt")]):
        trainer = trainer_for(tmp_path / "run", epochs)
        trainer.loggers = [TensorBoardLogger(tmp_path, "board", version), CSVLogger(tmp_path, "csv", version)]
        trainer.fit(Net(), ckpt_path=resume)
    first, second = (scalars_in(tmp_path / f"board/version_{version}") for version in (0, 1))
    assert first["distckpt/durable_step"][-1] == (12, 12) and first["distckpt/saves"][-1] == (12, 2)
    assert first["distckpt/stall_seconds"][0][0] == 6 and len(first["distckpt/stall_seconds"]) <= 5
    assert "distckpt/total_wait_seconds" not in first  # the waits of the background thread cost the training nothing
    assert second["distckpt/resumed_step"][0] == (12, 12)
    assert "distckpt/durable_step" in (tmp_path / "csv/version_0/metrics.csv").read_text()
