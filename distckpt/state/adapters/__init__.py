"""The kinds of thing that a state can hold. A new kind is one `Adapter`, listed here."""

from distckpt.state.adapters.arrays import ArrayAdapter, GeneratorAdapter, TensorAdapter
from distckpt.state.adapters.base import Adapter
from distckpt.state.adapters.containers import DictAdapter, ListAdapter, PerRankAdapter, ValueAdapter
from distckpt.state.adapters.modules import ModuleAdapter
from distckpt.state.adapters.objects import ObjectAdapter
from distckpt.state.adapters.optimizers import OptimizerAdapter
from distckpt.state.adapters.stateful import StatefulAdapter
from distckpt.state.kinds import set_adapters

# The first that matches an object has it.
ADAPTERS: list[Adapter] = [
    PerRankAdapter(),
    ModuleAdapter(),
    OptimizerAdapter(),
    GeneratorAdapter(),
    TensorAdapter(),
    ArrayAdapter(),
    StatefulAdapter(),
    DictAdapter(),
    ListAdapter(),
    ObjectAdapter(),
    ValueAdapter(),
]
set_adapters(ADAPTERS)
