"""Under `empty_init`, an initialiser is recorded and takes no memory."""

from torch import nn

from lightning_fsdp_ext.integration.building import uninitialised
from tests.support.checkpoints import assert_same
from tests.support.parity import weights


def test_initialisers_that_ddp_skips_take_effect_and_no_memory():
    with uninitialised():
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
        model = nn.TransformerEncoder(layer, 2).half()
        nn.init.constant_(model.layers[1].linear1.bias, 3)
        model.layers[1].linear2.weight.data[0] = 0
    assert all(param.is_empty for param in model.parameters())
    first, second = (weights(each) for each in model.layers)
    assert second.pop("linear1.bias").eq(3).all() and not second["linear2.weight"][0].any()
    assert_same(second.pop("linear2.weight")[1:], first["linear2.weight"][1:])
    assert_same(second, {key: first[key] for key in second})
    assert 0.08 < first["linear1.weight"].std() < 0.12  # uniform within 1 / sqrt(32)
