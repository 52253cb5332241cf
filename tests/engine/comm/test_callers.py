"""Threads and forked workers that use a sharded weight: it works, or raises there and then."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from tests.support.harness import distributed
from tests.support.internals import twins
from tests.support.parity import Task, assert_close, assert_like_ddp, batch


@distributed()
def test_a_thread_beside_training_raises_and_the_run_goes_on():
    def log(trainer, module, *args):
        if trainer.is_global_zero and type(module.net.stem.weight) is not torch.nn.Parameter:
            futures.append(pool.submit(module.net.stem.weight.detach().norm))
            futures.append(pool.submit(module, batch()))
            while not futures[-1].done():
                pass

    futures = []
    with ThreadPoolExecutor(1) as pool:
        assert_like_ddp(callbacks=lambda: [LambdaCallback(on_train_batch_end=log)], limit_train_batches=2)
    assert futures or torch.distributed.get_rank()
    for future in futures:
        with pytest.raises(RuntimeError, match=r"Another thread cannot use net\.stem\.weight.*\.cpu\(\)"):
            future.result()


@distributed()
def test_a_thread_that_is_waited_for_works():
    class Waiting(Task):
        def on_train_batch_end(self, *args):
            if self.global_rank == 0:
                with ThreadPoolExecutor(1) as pool:
                    self.seen = pool.submit(lambda: [self.net.stem.weight.norm(), self(batch())]).result()

    assert_like_ddp(Waiting)


@distributed(ranks=2)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_worker_raises_with_the_remedy():
    def first(collate):
        return next(iter(DataLoader(range(1), collate_fn=collate, num_workers=1, multiprocessing_context="fork")))

    module, _, twin = twins(ignored=("head",))
    for use in (lambda _: module.stem(batch()), lambda _: module.stem.weight.cpu()):
        with pytest.raises(RuntimeError, match=r"DataLoader worker, cannot use stem\.weight.*ignored_modules"):
            first(use)
    assert_close(first(lambda _: module.head(torch.ones(13)).detach()), twin.head(torch.ones(13)))
    assert_close(module(batch()), twin(batch()))
