"""FSDP1's private names, as `tensors/fsdp1_internals.py` uses them. The oracle is the model before it was wrapped."""

import torch
from torch import nn

from distckpt.tensors import fsdp1_internals as internals
from tests.state.test_fsdp1 import fsdp
from tests.support.ranks import run_ranks


def look_inside(rank):
    for original in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
        model[1].weight = model[0].weight
        whole = {(module, name): each.detach().clone() for module in model for name, each in module.named_parameters()}
        assert not any(map(internals.has_flattened_parameters, model.modules()))
        wrapper = fsdp(model, use_orig_params=original)
        assert all(map(internals.has_flattened_parameters, model))
        assert all(map(internals.is_flattened, wrapper.parameters()))

        (unit,) = internals.Unit.all_of([wrapper])
        members = unit.members()
        assert [len(member.attributes) for member in members] == [2, 1, 1, 1, 1]
        for attributes, shape, stepped, offset, start, count, *_ in members:
            assert all(whole[attribute].shape == shape for attribute in attributes)
            assert torch.equal(stepped[offset : offset + count], whole[attributes[0]].flatten()[start : start + count])
        assert {member.stepped for member in members} == set(wrapper.parameters())

        stand_ins = {attribute: nn.Parameter(values) for attribute, values in whole.items()}
        with internals.unflattened([wrapper], [unit], stand_ins):
            assert set(wrapper.parameters()) == set(stand_ins.values())
            assert not any(getattr(wrapper, name) for name in internals._HOOKS)
        assert all(getattr(wrapper, name) for name in internals._HOOKS)

        # These are only set or looked for, so another name would raise nothing.
        wrapper(torch.ones(3)).backward()
        assert wrapper._handle._prefetched is False and wrapper._handle.flat_param._local_shard.ndim == 1
        assert not unit.has_unreduced_gradients()
        with wrapper.no_sync():
            wrapper(torch.ones(3)).backward()
        assert unit.has_unreduced_gradients() and hasattr(wrapper._handle.flat_param, "_saved_grad_shard")


def test_the_private_names_mean_what_they_did():
    run_ranks(2, look_inside)
