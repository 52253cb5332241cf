"""fabric.save, load and load_raw."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from lightning_fsdp_ext import Unsupported, load_checkpoint
from tests.support.checkpoints import FORMATS, Rich, assert_same, on_first_rank
from tests.support.fabric import launched, ours, train
from tests.support.harness import distributed
from tests.support.parity import ADAMW, Net, assert_close, build, weights


def start(strategy, net=Rich, empty=False):
    fabric = launched(strategy)
    with fabric.init_module(empty_init=empty):
        module = build(net)
    model = fabric.setup_module(module)
    optimizer = fabric.setup_optimizers(ADAMW(list(model.parameters())[::-1]))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return fabric, {"net": model, "adam": optimizer, "schedule": schedule, "step": 0}


def go_on(fabric, state, steps=2):
    for _ in range(steps):
        train(fabric, state["net"], state["adam"], [state["step"]])
        state["schedule"].step()
        state["step"] += 1
    return weights(state["net"])


@FORMATS
@pytest.mark.parametrize("empty", [False, True])
@distributed()
def test_a_resumed_run_equals_the_uninterrupted_one(kind, empty, tmp_path):
    fabric, state = start(ours(state_dict_type=kind))
    go_on(fabric, state)
    fabric.save(
        tmp_path / "a", {**state, "extra": {"best": torch.ones(2), "weight": state["net"].stem.weight.detach()}}
    )
    saved, expected = weights(state["net"]), go_on(fabric, state)
    fabric, state = start(ours(), empty=empty)
    rest = fabric.load(tmp_path / "a", state)
    assert_same(rest, {"extra": {"best": torch.ones(2), "weight": saved["stem.weight"]}})
    assert_same(go_on(fabric, state), expected)
    for whole in (fabric.load(tmp_path / "a"), load_checkpoint(tmp_path / "a")):
        assert whole["net"].keys() == saved.keys()
        if fabric.is_global_zero:  # whose buffers are saved
            assert_same(dict(whole["net"]), saved)
        assert whole["step"] == 2 and type(whole["adam"]["state"][0]["exp_avg"]) is torch.Tensor


@FORMATS
def test_at_another_world_size(kind, tmp_path):
    _save(layout=(3, "direct"), kind=kind, path=tmp_path / "a")
    _resume_beside_ddp(layout=(2, "direct"), path=tmp_path / "a")


@distributed()
def _save(kind, path):
    fabric, state = start(ours(state_dict_type=kind))
    go_on(fabric, state)
    fabric.save(path, state)


@distributed()
def _resume_beside_ddp(path):
    on_first_rank(lambda: torch.save(load_checkpoint(path), f"{path}.whole"))
    results = []
    for strategy, source in ((ours(), path), ("ddp", f"{path}.whole")):
        fabric, state = start(strategy)
        fabric.load(source, state)
        results.append(go_on(fabric, state))
    assert_close(*results)


@FORMATS
@distributed(2)
def test_filter_strict_and_several_models(kind, tmp_path):
    fabric, state = start(ours(state_dict_type=kind), Net)
    go_on(fabric, state)
    second = fabric.setup(build(Rich))
    chosen = {"net": state["net"], "second": second, "none": state["net"]}
    fabric.save(tmp_path / "a", chosen, filter={"net": lambda key, _: "head" in key, "none": lambda *_: False})
    expected = weights(state["net"]), weights(second)

    fabric, state = start(ours(), Net)
    before, state["second"] = weights(state["net"]), fabric.setup(Rich())
    with pytest.raises(KeyError, match="'adam' that does not exist"):
        fabric.load(tmp_path / "a", state)
    with pytest.raises(RuntimeError, match=r"Missing key.*stem\.weight"):
        fabric.load(tmp_path / "a", {"net": state["net"]})
    assert fabric.load(tmp_path / "a", state, strict=False) == {}
    assert_same(weights(state["net"]), {key: (expected[0] if "head" in key else before)[key] for key in before})
    assert_same(weights(state["second"]), expected[1])


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
@pytest.mark.parametrize("when", ["before", "after", "never"])
@distributed(2)
def test_load_raw(name, when, tmp_path):
    torch.manual_seed(1)
    saved, fabric = Net().state_dict(), launched(ours())
    on_first_rank(partial(torch.save if name == "a.pth" else save_file, saved, tmp_path / name))
    with fabric.init_module(empty_init=when != "never"):
        model = Net()
    model = fabric.setup(model) if when == "after" else model
    fabric.load_raw(tmp_path / name, model)
    model = fabric.setup(model) if when == "before" else model
    assert_same(weights(model), dict(saved))
    assert when != "never" or {type(param) for param in model.parameters()} == {torch.nn.Parameter}


@FORMATS
@distributed(2, transports=["direct"])
def test_the_stock_strategys_layout(kind, tmp_path):
    """It refuses CPUs, so this writes its layout: optimizer state by name, and for a directory, the rest apart."""
    fabric, state = start("ddp", Net)
    go_on(fabric, state)
    whole = {"net": weights(state["net"]), "adam": state["adam"].state_dict()}
    names = [name for name, _ in state["net"].module.named_parameters()][::-1]
    adam = {
        "state": {names[number]: entry for number, entry in whole["adam"]["state"].items()},
        "param_groups": [{**whole["adam"]["param_groups"][0], "params": sorted(names)}],
    }
    rest, path = {"step": 2, "schedule": state["schedule"].state_dict()}, tmp_path / "a"
    if kind == "sharded":
        dcp.save({"net": whole["net"], "adam": adam}, checkpoint_id=path)
    on_first_rank(
        lambda: (
            torch.save(rest, path / "meta.pt")
            if path.is_dir()
            else torch.save({**rest, "net": whole["net"], "adam": adam}, path)
        )
    )
    expected = go_on(fabric, state)
    fabric, state = start(ours(), Net)
    assert fabric.load(path, state) == {}
    assert_close(go_on(fabric, state), expected)


@distributed(ranks=2, transports=["direct"])
def test_a_load_is_restricted_whatever_the_state_holds(tmp_path):
    for strategy in ("ddp", ours()):
        fabric, state = start(strategy)
        fabric.save(tmp_path / "a", {**state, "loader": DataLoader([1, 2])})
        asking = {**state, "loader": DataLoader([]), "folder": tmp_path}
        with pytest.raises(Exception, match="Weights only load failed"):
            fabric.load(tmp_path / "a", asking, strict=False)
        fabric.load(tmp_path / "a", asking, strict=False, weights_only=False)
        assert asking["loader"].dataset == [1, 2]


@distributed(2)
def test_a_file_that_is_overwritten_in_place_changes_nothing_that_was_loaded(tmp_path):
    fabric, saved = launched(ours()), Net().state_dict()
    torch.save(saved, path := tmp_path / str(fabric.global_rank))
    path = fabric.broadcast(path)
    with fabric.init_module(empty_init=True):
        reference = Net()
    fabric.load_raw(path, reference)
    kept, expected = fabric.load(path), torch.load(path)
    on_first_rank(lambda: torch.save(Net().state_dict(), path))
    assert_same(kept, dict(expected))
    with pytest.raises(Unsupported, match="overwritten in place"):
        weights(reference)
