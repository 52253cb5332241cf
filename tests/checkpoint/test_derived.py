"""What was sharded like a weight when it was saved, such as an EMA, is sharded again after a resume."""

import torch
import torch.distributed as dist

from tests.support import gpu
from tests.support.checkpoints import Statistics, strategy, train
from tests.support.harness import distributed, on_gpus
from tests.support.parity import Task, assert_close, ddp, is_sharded, plain


@distributed(2)
def test_a_copy_that_one_rank_alone_keeps_and_a_part_of_one_are_ordinary(tmp_path):
    class Keeping(Statistics):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.own = self.means[0].clone() if dist.get_rank() else None
            self.row = self.means[2][1:]

    train(strategy("full"), Task, callbacks=[first := Statistics()]).save_checkpoint(tmp_path / "a")
    train(strategy("full"), Task, 2, tmp_path / "a", [second := Keeping()])
    if dist.get_rank():
        assert type(second.own) is torch.Tensor
    assert_close(plain(second.own if dist.get_rank() else first.means[0]), first.values()[0])
    assert_close(plain(second.row), second.values()[2][1:])


@gpu.simulated_only
@on_gpus()
def test_a_hook_that_moves_it_to_the_gpu_puts_only_a_share_there(tmp_path):
    def to_gpu(tensor):
        before = torch.cuda.memory_allocated()
        moved = tensor.to("cuda")
        assert torch.cuda.memory_allocated() == before
        return moved

    train(ddp(), Task, epochs=2, callbacks=[expected := Statistics()])
    train(strategy("full"), Task, callbacks=[Statistics()]).save_checkpoint(tmp_path / "a")
    train(strategy("full"), Task, 2, tmp_path / "a", [actual := Statistics(to_gpu)])
    assert all(is_sharded(each) and each.is_cuda for each in actual.means + actual.squares)
    assert_close(actual.values(), expected.values())
