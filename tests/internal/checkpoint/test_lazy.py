"""Tensors that are read on demand."""

import copy

import torch

from lightning_fsdp_ext.checkpoint.lazy import lazy
from tests.support.checkpoints import assert_same


def test_lazy_tensor_acts_as_a_plain_one():
    values = torch.arange(24.0)
    tensor, twin = lazy(values.__getitem__, (4, 6), torch.float32), values.view(4, 6).clone()
    for use in (lambda t: t.t()[2:, 1], lambda t: torch.cat([t, t]), lambda t: t.half(), copy.deepcopy, torch.sum):
        assert_same(use(tensor).clone(), use(twin))
    for side in (tensor, twin):
        side[1].mul_(2)
        side.data[:, 0] = 7
    assert tensor.tolist() == twin.tolist() and (tensor.numpy() == twin.numpy()).all()
    assert values.tolist() == list(range(24))
