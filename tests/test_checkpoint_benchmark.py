"""The benchmark's turns run. Nothing here asserts how fast anything is."""

from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import checkpoints, pretrained
from benchmarks.workloads import WORKLOADS
from tests.support.checkpoints import on_first_rank
from tests.support.harness import distributed


@distributed(2, ["direct"])
def test_every_contender_is_timed(tmp_path):
    workload = replace(WORKLOADS["wide"], width=32, layers=1, vocabulary=32)
    timings = checkpoints.take_turns(torch.device("cpu"), workload, tmp_path, rounds=1)
    if dist.get_rank() == 0:
        expected = [(contender, column) for contender in checkpoints.CONTENDERS for column in checkpoints.COLUMNS]
        assert sorted(timing[:2] for timing in timings) == sorted(expected)
        assert "| fsdp_ext, sharded |" in checkpoints._time_table(timings)


@distributed(2, ["direct"])
def test_the_pretrained_model_is_weighed(tmp_path):
    workload = replace(WORKLOADS["big"], width=64, layers=1, vocabulary=32)
    on_first_rank(lambda: pretrained._save(workload, tmp_path))
    with mock.patch.object(pretrained, "_status_bytes", {"VmRSS": 10, "VmHWM": 25}.get):
        for quantised in (False, True):
            assert pretrained._fit(torch.device("cpu"), tmp_path, quantised, sharded=True) == 15
