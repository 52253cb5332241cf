from contextlib import ExitStack

from .. import patches

_patch = ExitStack()


def start(before):
    stop()
    _patch.enter_context(patches.announced_collectives(before))


stop = _patch.close
