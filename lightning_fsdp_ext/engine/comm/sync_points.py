"""The table of sync points: the places at which a rank waits for all the others, serving their requests meanwhile.

Ranks meet when their sync points have equal names. When the names differ, patience decides: the ranks with the least
give up and do their work alone, while the others go on waiting. If none can give up, all raise.

For example, rank 0 alone logs `p.grad.norm()` while rank 1 has gone on to the optimizer's step. A reduction has
ordinary patience and the step is required, so rank 0 gives up, gathers the gradient (which rank 1 serves), takes the
norm alone, and then meets rank 1 at the step.
"""

import enum
from typing import NamedTuple


class Patience(enum.IntEnum):
    """A rank yields to those with more."""

    SHORTCUT = -2  # Meeting only saves work, so it must not shake any rank off another sync point.
    NONE = -1  # A rank only asks whether all the others are here too, and must not shake them off anything.
    LEAST = 0  # Nothing is lost if the ranks do not meet.
    ORDINARY = 1  # A rank that is alone does the work by itself, or later.
    LASTING_READ = 2  # A rank that also logs something must not shake the others off a running average.
    WRITE = 3  # A rank that is alone must make the tensor rank-local, which costs its memory for good.
    BUFFERS = 4  # DDP would broadcast here, so only a required sync point comes first.
    REQUIRED = 5


class SyncPoint(NamedTuple):
    name: str
    patience: Patience = Patience.REQUIRED
    remedy: str = ""  # for the error, if the ranks cannot meet
    owner: object = None  # what waits here, for a rank that has to be told which of several models that is

    def by(self, owner: object) -> "SyncPoint":
        return SyncPoint(self.name, self.patience, self.remedy, owner)

    def of(self, subject: object) -> "SyncPoint":
        """With `subject` in the place of the braces in its name."""
        return SyncPoint(self.name.format(subject), self.patience, self.remedy)


_EQUAL_COUNTS = (
    "Every rank must call backward the same number of times, and finish it. On a rank with nothing to learn, return "
    "None from training_step or use loss * 0. Under Fabric, use torch's Join for unequal numbers of batches."
)
_SAME_BACKWARD = f"{_EQUAL_COUNTS} Only loss * 0 takes part in a collective inside backward, such as SyncBatchNorm's."
_FOLLOWABLE = (
    "It has skipped this batch or run out of batches. It can join in a backward, in the step of an optimizer that "
    "Lightning or Fabric gave you, in their clip_gradients() and in self.log(), but in no other collective or write. "
    "Move that out of the step, or give this rank a batch and use loss * 0."
)
_SAME_END = (
    "Ranks may have unequal numbers of batches only if training_step takes a batch, and not a dataloader_iter. To end "
    "an epoch early, do so on all ranks."
)
_SAME_WRITE = "Every rank holds a part of it, so make the same write on all ranks, or call unshard(model) first."
_WHOLE_COPY = "Not all ranks made it, or kept it. To work on some ranks only, start from a whole copy, as .cpu() gives."

# Sharding a model, and the end of its run.
RUN_START = SyncPoint("the start of a run")
SHARDING = SyncPoint("the start of sharding")
SHARED_MEMORY = SyncPoint("a look for shared memory")
META_TENSORS = SyncPoint("a look for meta tensors")
INITIALISERS_START = SyncPoint("the initialisers")
INITIALISERS_END = SyncPoint("the end of the initialisers")
RUN_END = SyncPoint("the end of a run")
PROGRAM_END = SyncPoint("the end of the program")

# A step.
BATCH_START = SyncPoint("the start of a batch", Patience.LEAST)
BUFFERS = SyncPoint("the broadcast of buffers", Patience.BUFFERS)
GATHER_BUDGET = SyncPoint("the choice of a gather budget", Patience.ORDINARY)
FREEING_GRADIENTS = SyncPoint("freeing cleared gradients #{}", Patience.ORDINARY)
BACKWARD_START = SyncPoint("the start of backward", remedy=_EQUAL_COUNTS)
WHOLE_GRADIENTS = SyncPoint("the start of backward, with whole gradients")
RECOMPUTE = SyncPoint("the choice to recompute {}", Patience.ORDINARY)
EARLY_STEP = SyncPoint("the update of {}", Patience.ORDINARY)
BACKWARD_END = SyncPoint("the end of backward", remedy=_SAME_BACKWARD)
STEP = SyncPoint("an optimizer step", remedy=_SAME_WRITE)
STEP_GRADIENTS = SyncPoint("the gradients of an optimizer step", remedy=_SAME_WRITE)
MUON_STEP = SyncPoint("a step of Muon")
STEP_END = SyncPoint("the end of an optimizer step")
STEP_INPUTS = SyncPoint("the inputs of an optimizer step", remedy=_SAME_WRITE)

# Ranks that skip a batch or run dry.
BATCH_COUNT = SyncPoint("the count of an epoch's batches")
SHORT_OF_BATCHES = SyncPoint("the question whether any rank has more batches", Patience.NONE)
FOLLOWING = SyncPoint("the end of the other ranks' step", remedy=_FOLLOWABLE)
SCALED_UPDATE = SyncPoint("unscaling replicated gradients", Patience.ORDINARY)
CATCHING_UP = SyncPoint("catching up with the ranks that had a batch")
UNEVEN_STEP_END = SyncPoint("the end of a step for which some rank had no batch")
EPOCH_END = SyncPoint("the end of an epoch's batches", remedy=_SAME_END)

# The search for a batch size.
TRIAL_END = SyncPoint("the end of a trial")
TAKING_BACK = SyncPoint("taking back a trial's updates")

# The user's operations on sharded tensors.
READ = SyncPoint("an operation on {}", Patience.ORDINARY)
LASTING_READ = SyncPoint("an operation on {}", Patience.LASTING_READ)
DERIVED_WRITE = SyncPoint("an operation on {}", Patience.WRITE)
WRITE = SyncPoint("a write to {}", remedy=_SAME_WRITE)
SETTING_DATA = SyncPoint("setting {}", Patience.ORDINARY)
REDUCTION = SyncPoint("{}", Patience.ORDINARY)
REDUCTION_IN_STEP = SyncPoint("{}", remedy=_WHOLE_COPY)
UNNUMBERED_GATHER = SyncPoint("a gather of {}", remedy=_WHOLE_COPY)
NUMBERING = SyncPoint("the numbering of new tensors", Patience.ORDINARY)
SUMMON_START = SyncPoint("summon_full_params on {} parameters", Patience.ORDINARY)
SUMMON_END = SyncPoint("the end of summon_full_params, which writes edits back", remedy=_SAME_WRITE)
UNSHARD = SyncPoint("unshard", Patience.ORDINARY)
FOREIGN_COLLECTIVE = SyncPoint("a collective outside the engine ({})")

# Checkpoints and callbacks.
CHECKPOINT = SyncPoint("{}", remedy="Save and load checkpoints on all ranks together.")
LOAD = SyncPoint("loading a checkpoint", remedy=_SAME_WRITE)
SAVE = SyncPoint("a save")
LONE_SAVE_END = SyncPoint("the end of rank zero's save", Patience.LEAST)
AVERAGING_WEIGHTS = SyncPoint("an update of averaged weights", remedy=_SAME_WRITE)
STATISTICS = SyncPoint(
    "the statistics of {} gradients",
    remedy="Every rank must measure the same gradients, so set one to None on all ranks or on none.",
)
WAITING_TIMES = SyncPoint("a look at the waits", Patience.ORDINARY)
