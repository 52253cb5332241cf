"""torch.compile: the graphs that it makes, and DDP's numbers."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from lightning_fsdp_ext import MixedPrecisionPolicy, Unsupported
from tests.support.graphs import OTHER_USES, PRODUCTS, Uses
from tests.support.harness import distributed, on_gpus
from tests.support.parity import (
    SGD,
    Block,
    Net,
    Task,
    assert_close,
    assert_like_ddp,
    build,
    ddp,
    fit,
    loader,
    ours,
    trainer,
    weights,
    with_compiled_blocks,
)


class Counting:
    """A back end that notes how many operators each graph has."""

    def __init__(self):
        torch.compiler.reset()
        self.sizes = []

    def __call__(self, graph, inputs):
        self.sizes.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


class Llama(L.LightningModule):
    def __init__(self, lora=False):
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
        self.net = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, use_cache=False, **sizes))
        self.layers = list(self.net.model.layers)
        if lora:
            import peft

            peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"]), self.net)

    def training_step(self, tokens):
        return self.net(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return SGD([param for param in self.parameters() if param.requires_grad])


def tokens():
    return DataLoader(torch.randint(37, (16, 5), generator=torch.Generator().manual_seed(0)), batch_size=2)


BY_LAYER = {"auto_wrap_policy": ["LlamaDecoderLayer"]}
CAST_ALL = {"mixed_precision": MixedPrecisionPolicy(cast_all=True)}
AS_NEEDED = {"activation_checkpointing_policy": "as_needed"}
CHECKPOINTED = {"activation_checkpointing_policy": ["LlamaDecoderLayer"]}


@distributed()
@pytest.mark.parametrize(
    ("lora", "options"),
    [(False, {}), (False, CAST_ALL), (True, CHECKPOINTED), (False, AS_NEEDED)],
    ids=["plain", "cast_all", "lora, recomputed", "as needed"],
)
def test_equal_blocks_share_one_graph(lora, options):
    def run(backend):
        module = build(partial(Llama, lora))
        for layer in module.layers if backend else ():
            layer.compile(backend=backend, fullgraph=True)
        trainer(ours(**BY_LAYER, **options), precision="bf16-mixed").fit(module, tokens())
        return weights(module)

    backend = Counting()
    assert_close(run(backend), run(None), 1e-3)
    assert len(backend.sizes) == 1 + lora  # The input of a frozen model's first block needs no gradient.


@distributed()
@pytest.mark.parametrize("options", [{}, CHECKPOINTED], ids=["plain", "recomputed"])
def test_a_compiled_model_gets_the_graph_of_a_compiled_block(options):
    def sizes(compile_it):
        backend, module, counts = Counting(), build(Llama), []
        compile_it(module, backend)
        note = LambdaCallback(on_train_batch_end=lambda *_: counts.append(len(backend.sizes)))
        trainer(ours(**BY_LAYER, **options), precision="bf16-mixed", callbacks=note).fit(module, tokens())
        assert counts == counts[:1] * 4, backend.sizes
        return backend.sizes

    (of_block,) = sizes(lambda module, backend: [layer.compile(backend=backend) for layer in module.layers])
    of_model = sizes(lambda module, backend: setattr(module, "net", torch.compile(module.net, backend=backend)))
    assert of_model.count(of_block) == 1, of_model


@distributed()
def test_a_full_graph_over_several_units_is_refused_with_the_remedy():
    module = build(Task)
    module.net.compile(backend=Counting(), fullgraph=True)
    with pytest.raises(Unsupported, match=r"block\.compile"):
        trainer(ours()).fit(module, loader(1))


@distributed()
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.filterwarnings("ignore:.*(should not be instantiated|not a leaf Tensor)")
def test_a_graph_may_use_a_weight_in_any_way(precision):
    make = partial(with_compiled_blocks, partial(Uses, PRODUCTS | OTHER_USES))
    assert_like_ddp(make, partial(ours, auto_wrap_policy={Uses}), data=partial(loader, 2), precision=precision)


QUESTIONS = [
    lambda weight: isinstance(weight, nn.Parameter),
    lambda weight: torch.is_tensor(weight),
    lambda weight: weight.is_leaf,
    lambda weight: weight.grad is None,
    lambda weight: weight.requires_grad,
    lambda weight: weight.dtype == torch.float32,
    lambda weight: getattr(weight, "is_marked", False),
    lambda weight: len(weight) + weight.numel() + weight.dim(),
]


class Asking(Block):
    def __init__(self):
        super().__init__()
        self.up.weight.is_marked = True

    def forward(self, x):
        answers = torch.tensor([float(question(self.up.weight)) for question in QUESTIONS])
        return super().forward(x), answers


@distributed()
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_compiled_code_gets_ddps_answers_about_a_weight(precision):
    class Answering(Task):
        def __init__(self):
            super().__init__(partial(Net, Asking, 1))
            torch.compiler.reset()
            self.net.blocks[0].compile(backend="eager", fullgraph=True)
            self.is_tensor = torch.compile(lambda weight: torch.tensor(torch.is_tensor(weight)), backend="eager")
            self.seen = []

        def forward(self, x):
            x, answers = self.net.blocks[0](self.net.stem(x))
            self.seen += [answers, self.is_tensor(self.net.head.weight)]  # The head's weight is outside its call.
            return self.net.head(x)

    assert_like_ddp(Answering, partial(ours, auto_wrap_policy={Asking}), data=partial(loader, 2), precision=precision)


def clamp_data(block):
    block.up.weight.data.clamp_(-0.1, 0.1)


def scale_without_gradients(block):
    with torch.no_grad():
        torch._foreach_mul_([block.up.weight, block.norm.weight], 0.9)


def assign_data(block):
    block.up.weight.data = block.up.weight.data.clamp(-0.1, 0.1)


def write_between_two_norms(block):
    weight = block.up.weight
    before = weight.norm()
    torch.compiler.disable(weight.data.mul_)(0.9)
    return weight.norm() / before


def keep_a_view(block):
    if not hasattr(block, "kept"):
        block.kept = block.up.weight.detach().chunk(2)[0]
    return block.kept.mean()


def write_after_a_break(block):
    row = block.up.weight.data[0]
    torch._dynamo.graph_break()
    row.mul_(0.9)


class Writing(Block):
    def __init__(self, write):
        super().__init__()
        self.write = write

    def forward(self, x):
        factor = self.write(self)
        return super().forward(x) * (1 if factor is None else factor)


@distributed()
@pytest.mark.parametrize(
    "write",
    [clamp_data, scale_without_gradients, assign_data, write_between_two_norms, keep_a_view, write_after_a_break],
)
def test_a_compiled_block_may_write_to_a_weight_or_keep_a_view(write):
    """The oracle is not compiled, since torch's own graph gives other numbers after an assignment to `.data`."""

    def make(**options):
        torch.compiler.reset()
        task = Task(partial(Net, partial(Writing, write), 2))
        for block in task.net.blocks:
            block.compile(**options)
        return task

    options = {"data": partial(loader, 2), "precision": "bf16-mixed"}
    expected = fit(partial(Task, partial(Net, partial(Writing, write), 2)), ddp(), **options)
    backend = Counting()
    assert_close(fit(partial(make, backend=backend), ours(), **options), expected)
    assert backend.sizes
    if write in (clamp_data, keep_a_view):
        with pytest.raises(Unsupported, match="write to or return none"):
            fit(partial(make, backend="eager", fullgraph=True), ours(), **options)


@distributed()
def test_a_full_graph_with_a_weight_outside_its_call_is_refused_with_the_remedy():
    class Outside(Task):
        def forward(self, x):
            return self.product(x, self.net.stem.weight)[:, :3]

    torch.compiler.reset()
    module = build(Outside)
    module.product = torch.compile(lambda x, weight: x @ torch.t(weight), backend="eager", fullgraph=True)
    with pytest.raises(Unsupported, match="use only its own weights"):
        trainer(ours()).fit(module, loader(1))


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        nn.utils.clip_grad_norm_(self.parameters(), 0.5)
        optimizer.step()


class CompiledStep(Task):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.step = torch.compile(lambda closure: optimizer.step(closure=closure), backend="eager")
        return optimizer

    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        self.step(closure)
        self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.increment_completed()


class ReplacedStep(Task):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer


@distributed()
@pytest.mark.parametrize("kind", [Manual, CompiledStep, ReplacedStep])
def test_a_compiled_update(kind):
    def run(compiled):
        torch.compiler.reset()
        module = build(kind if compiled or kind is Manual else Task)
        trainer(ours()).fit(torch.compile(module, backend="eager") if compiled else module, loader(3))
        return weights(module)

    assert_close(run(True), run(False))


@on_gpus()
def test_cuda_graphs_are_refused():
    torch.compiler.reset()
    module = build(Task)
    module.net.blocks[0].compile(mode="reduce-overhead")
    with pytest.raises(Unsupported, match="CUDA graph"):
        trainer(ours()).fit(module, loader(1))


@distributed()
def test_inductor():
    def make():
        task = Task()
        for block in task.net.blocks:
            # Otherwise Inductor skips the rounding of casts that it can fuse, and under DDP it sees more of them.
            block.compile(fullgraph=True, options={"emulate_precision_casts": True})
        return task

    torch.compiler.reset()
    assert_like_ddp(make, precision="bf16-mixed")
