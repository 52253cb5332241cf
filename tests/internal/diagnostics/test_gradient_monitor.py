"""The collectives that GradientMonitor launches."""

from functools import partial

import pytest
import torch.distributed as dist
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_fsdp_ext.callbacks import GradientMonitor
from tests.support import parity
from tests.support.harness import distributed
from tests.support.hostile import tracing
from tests.support.monitoring import AWKWARD, monitored
from tests.support.parity import Net, Task, ours


@distributed(2)
def test_a_fixed_number_of_small_collectives_and_no_gather():
    class Traced(GradientMonitor):
        def on_before_optimizer_step(self, *args):
            with tracing() as trace:
                super().on_before_optimizer_step(*args)
            traces.append(trace)

    for depth, options, counts in [(1, {}, [1, 3]), (6, {}, [1, 3]), (1, {"on_non_finite": "ignore"}, [0, 3])]:
        traces = []
        monitored(partial(Task, partial(Net, depth=depth)), ours(), [Traced(2, **options)], max_steps=2)
        assert [list(map(str, trace)) for trace in traces] == [["combine"] * count for count in counts]
        assert all(event.nbytes <= 8 * 2 * (4 + 6 * depth) for event in traces[1])


@distributed()
def test_histograms_match_whole_gradients_and_gather_nothing(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    class Traced(GradientMonitor):
        def on_before_optimizer_step(self, *args):
            with tracing() as trace:
                super().on_before_optimizer_step(*args)
            assert list(map(str, trace)) == ["combine"] * 4

    board, recorder = TensorBoardLogger(tmp_path, version=0), parity.Recorder()
    fitter = parity.trainer(ours(), logger=board, callbacks=[Traced(1, histograms=True), recorder], max_steps=1)
    fitter.fit(parity.build(AWKWARD), parity.loader())
    if dist.get_rank() == 0:
        events = EventAccumulator(board.log_dir).Reload()
        grads = {name: grad for name, grad in recorder.gradients[0].items() if grad is not None}
        assert set(events.Tags()["histograms"]) == {f"grad_histogram/{name}" for name in grads}
        for name, grad in grads.items():
            (event,) = events.Histograms(f"grad_histogram/{name}")
            found = event.histogram_value
            assert (found.min, found.max, found.num) == (grad.min().item(), grad.max().item(), grad.numel())
            assert found.bucket == (grad.histc(64).tolist() if grad.numel() > 1 else [0] * 63 + [1])
            assert found.bucket_limit[31] == pytest.approx((found.min + found.max) / 2)
            assert found.sum == pytest.approx(grad.sum().item(), abs=1e-5)
            assert events.Scalars(f"grad_norm/{name}")[0].value == pytest.approx(grad.norm().item(), rel=1e-5)
