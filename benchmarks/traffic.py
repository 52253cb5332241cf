"""What rank 0, the busiest, sends and opens for a step, a save, a load and a stall, as the world grows."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from fsspec.implementations.local import LocalFileSystem
from torch import nn

from benchmarks import report, scale
from lightning_fsdp_ext.checkpoint import sharded
from lightning_fsdp_ext.checkpoint.boxes import Box
from lightning_fsdp_ext.checkpoint.checkpointer import Checkpointer
from lightning_fsdp_ext.checkpoint.files import Location
from lightning_fsdp_ext.engine.comm.control import ControlGroup
from lightning_fsdp_ext.engine.layout import ALIGNMENT
from lightning_fsdp_ext.engine.settings import Settings
from lightning_fsdp_ext.engine.sharding import shard
from lightning_fsdp_ext.engine.world import World


class Counts(NamedTuple):
    step_messages: int
    save_messages: int
    peers: int  # each is a socket
    stall_store_calls: int
    load_files: int


def count(ranks: int) -> Counts:
    with scale.fake_world(ranks), tempfile.TemporaryDirectory() as folder, _messages() as peers:
        training = scale.Training(4)
        training.shard()
        for _ in range(scale.WARMUP + 1):
            before = peers.total()
            training.step()
        step = peers.total() - before

        small = nn.Linear(ALIGNMENT, 1, bias=False)  # all of it lies on rank 0, since no other rank writes
        shard(small, World.get(), scale.CPU, Settings())
        before = peers.total()
        Checkpointer().save({"state_dict": small.state_dict()}, f"{folder}/a", small, [], state_dict_type="sharded")
        save = peers.total() - before
        return Counts(step, save, len(peers), _stall_calls(), _files_read(ranks, Location(f"{folder}/b")))


@contextmanager
def _messages() -> Iterator[Counter[int]]:
    peers: Counter[int] = Counter()
    swap = ControlGroup._swap

    def counting(self: ControlGroup, receives: dict[int, Any], sends: dict[int, Any]) -> Any:
        peers.update([*receives, *sends])
        return swap(self, receives, sends)

    with mock.patch.object(ControlGroup, "_swap", counting):
        yield peers


def _stall_calls() -> int:
    monitor = World.get().monitor
    with mock.patch.object(monitor, "_store", mock.Mock(wraps=monitor._store)) as store:
        monitor._report("is here")
        monitor.explain()
    return len(store.mock_calls)


def _files_read(ranks: int, folder: Location) -> int:
    """Of a checkpoint with a file for each rank."""
    module = nn.Linear(ALIGNMENT, ranks, bias=False)
    save, shape = (
        sharded.Save({"state_dict": module.state_dict()}, [], is_first=True, snapshot=False),
        module.weight.shape,
    )
    os.mkdir(folder.path)
    written = []
    with mock.patch("os.fsync"):
        for rank, row in enumerate(module.weight.detach().split(1)):
            pieces = sharded._Pieces(shape, torch.float32, {Box((rank, 0), (1, ALIGNMENT)): row})
            written.append(sharded._write_file(folder, f"__{rank}_0.distcp", {"model.weight": pieces}))
    save._commit(folder, folder, "0", written)
    checkpointer = Checkpointer()
    module = nn.Linear(ALIGNMENT, ranks, bias=False)  # the first shares its memory with the save, and would stay whole
    with mock.patch.object(LocalFileSystem, "_open", autospec=True, side_effect=LocalFileSystem._open) as opened:
        checkpointer.restore_weights(module, checkpointer.load(folder.path)["state_dict"])
        shard(module, World.get(), scale.CPU, Settings())
    return len({call.args[1] for call in opened.call_args_list if call.args[1].endswith(".distcp")})


def section() -> str:
    header = ["ranks", "messages in a step", "in a sharded save", "sockets", "store calls in a stall", "files read"]
    rows = [[str(ranks), *map(str, count(ranks))] for ranks in scale.RANKS]
    method = "Counted on rank 0 of torch's fake process group. Messages and sockets are those of the control group."
    return "\n\n".join([method, report.table(header, rows)])
