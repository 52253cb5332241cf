"""The two copies of Lightning have the same names in their `_lightning` modules."""

import pytorch_lightning as pl

import lightning_fsdp_ext
import lightning_fsdp_ext.pl


def test_it_offers_the_same_names():
    ours, theirs = lightning_fsdp_ext, lightning_fsdp_ext.pl
    assert theirs.__all__ == ours.__all__
    assert issubclass(theirs.FSDPExtStrategy, pl.strategies.DDPStrategy)
    assert dir(theirs._lightning) == dir(ours._lightning)
