"""What `integrations/deepspeed/internals.py` relies on. The other tests here go through each of its stores."""

import inspect
import re
from pathlib import Path

import deepspeed
import pytest
from deepspeed.runtime import engine
from deepspeed.runtime.fp16 import loss_scaler
from deepspeed.runtime.zero import config, stage3, stage_1_and_2
from deepspeed.utils import mixed_precision_linkage
from packaging.version import Version

from distckpt.integrations.deepspeed import internals
from tests.frameworks.deepspeed.support import join
from tests.libraries.test_interface import assert_classes_exist
from tests.support.ranks import run_ranks
from tests.test_docs import BLOCK, ROOT

# The names that are asked for with a default, or only assigned: no job would fail if one of them went.
QUIET_NAMES = {
    engine: [f"self.{name} += " for name in internals.COUNTERS],
    loss_scaler: [f"self.{name} = " for name in internals.LOSS_SCALE],
    mixed_precision_linkage: ["._hp_mapping = None"],
    config: ["zero_quantized_nontrainable_weights"],
    stage_1_and_2: [
        "self.dynamic_loss_scale = ",
        "self.offloaded_states",
        "self.torch_autocast_gradscaler = ",
        "self._offload_accumulated_param_ids = ",
    ],
    stage3: ["self.backup_optimizer = ", "self.dynamic_loss_scale = ", "self.offloaded_states", "ds_secondary_tensor"],
}


def test_the_installed_version_is_in_the_stated_range():
    oldest, newest = map(Version, re.search(r"versions (\S+) to (\S+)\.", internals.__doc__).groups())
    installed = Version(deepspeed.__version__)
    assert oldest <= installed
    assert installed.release[:2] <= newest.release


@pytest.mark.parametrize("module", QUIET_NAMES, ids=lambda module: module.__name__)
def test_deepspeed_still_has_the_names(module):
    source = inspect.getsource(module)
    assert [name for name in QUIET_NAMES[module] if name not in source] == []


def run_example(rank, folder, code):
    join()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(code, {})
        return [path.name for path in Path("run").glob("step-*")]


def test_the_example_in_the_manual_runs(tmp_path):
    code = BLOCK.search((ROOT / "docs" / "deepspeed.md").read_text())[3]
    assert len(run_ranks(2, run_example, tmp_path, code)[0]) == 2


def test_its_classes_are_where_they_were():
    assert_classes_exist("deepspeed")
