"""Tensors that share memory under DDP go on sharing it across a resume."""

from tests.support.checkpoints import FORMATS, strategy, train
from tests.support.harness import distributed
from tests.support.models import tie_by_data
from tests.support.parity import Net, Task, assert_close, ddp, weights


def tied_task():
    return Task(lambda: tie_by_data(Net()))


@FORMATS
@distributed(2)
def test_across_a_resume(kind, tmp_path):
    train(strategy(kind), tied_task).save_checkpoint(tmp_path / "a")
    resumed = train(strategy(kind), tied_task, epochs=2, path=tmp_path / "a")
    assert_close(weights(resumed.lightning_module), weights(train(ddp(), tied_task, epochs=2).lightning_module))
