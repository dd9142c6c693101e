import json

import pytest

from distckpt.publish.openmmlab import LogHistory, read_history


def train(epoch, memory=100, iter=50):
    return {"mode": "train", "epoch": epoch, "iter": iter, "lr": 0.02, "memory": memory, "loss": 1.0}


def val(epoch, **metrics):
    return {"mode": "val", "epoch": epoch, "iter": 625, "lr": 0.02, **metrics}


def text(*lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def read(*logs, unit="epoch"):
    return read_history([("log", log.encode() if isinstance(log, str) else log) for log in logs], unit)


LOG = text(
    {"env_info": "café \u2028 Python", "seed": 0},
    train(1, 3800),
    val(1, mAP=0.21, mAP_copypaste="0.21 0.4"),
    train(2, 3901),
    val(2, mAP=0.37),
)
EXPECTED = LogHistory({1: {"mAP": 0.21}, 2: {"mAP": 0.37}}, 3901)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(LOG, id="plain"),
        pytest.param(LOG.encode("utf-8-sig"), id="bom"),
        pytest.param(LOG.encode("utf-16"), id="utf-16"),
        pytest.param(LOG.encode("cp1252", "replace"), id="cp1252"),
        pytest.param(LOG.replace("\n", "\r\n"), id="crlf"),
        pytest.param("\n" + LOG.replace("\n", "\n \n"), id="blank-lines"),
        pytest.param(LOG.rstrip(), id="no-last-newline"),
        pytest.param(LOG + '{"mode": "val", "epoch": 3, "mAP": 0.9', id="cut-off"),
        pytest.param(LOG + "\0" * 40, id="nuls"),
        pytest.param(LOG.replace('"loss": 1.0', '"loss": NaN'), id="nan-loss"),
        pytest.param(LOG.replace("0.37", '"0.37"'), id="quoted-number"),
    ],
)
def test_logs_as_people_have_them_read_alike(content, caplog):
    assert read(content) == EXPECTED
    assert not caplog.records


def test_a_broken_line_in_the_middle_is_reported(caplog):
    assert read(text(train(1)) + '{"mode": "val", "epo\n' + text(val(2, mAP=0.3))).results == {2: {"mAP": 0.3}}
    assert "line 2" in caplog.text


def test_a_score_that_is_not_finite_is_no_score():
    assert read(text(val(1, mAP=float("nan"), acc=0.5, loss=float("inf")))).results == {1: {"acc": 0.5}}


def test_validation_lines_of_one_epoch_are_merged():
    assert read(text(val(1, loss=0.5), val(1, mAP=0.2))).results == {1: {"loss": 0.5, "mAP": 0.2}}


def test_an_epoch_that_was_trained_again_loses_its_old_score():
    first = text(train(1, 900), val(1, mAP=0.1), train(2), val(2, mAP=0.8), train(3), val(3, mAP=0.9))
    resumed = text(train(2), val(2, mAP=0.4), train(3))
    assert read(first, resumed) == LogHistory({1: {"mAP": 0.1}, 2: {"mAP": 0.4}}, 900)


def test_mmcv_by_iteration_scores_the_last_trained_iteration():
    log = text(train(1, iter=4000), val(1, mIoU=0.5), train(1, iter=8000), val(1, mIoU=0.6))
    assert read(log, unit="iter").results == {4000: {"mIoU": 0.5}, 8000: {"mIoU": 0.6}}


def test_mmengine_scalars():
    log = text(
        {"lr": 0.02, "loss": 1.25, "epoch": 1, "iter": 50, "memory": 3800, "step": 50},
        {"coco/bbox_mAP": 0.21, "data_time": 0.01, "time": 0.1, "step": 1},
    )
    assert read(log) == LogHistory({1: {"coco/bbox_mAP": 0.21}}, 3800)
