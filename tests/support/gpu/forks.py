"""A second fork server, which has the simulated GPU. The simulator must be in place before libraries look for CUDA."""

import multiprocessing
import os
from multiprocessing import context, forkserver, popen_forkserver
from unittest import mock

from . import environment, is_real

_server = forkserver.ForkServer()


class _Process(context.ForkServerProcess):
    @staticmethod
    def _Popen(process):
        # multiprocessing knows of only one server, and starts it with this process's environment.
        with (
            mock.patch.object(forkserver, "connect_to_new_process", _server.connect_to_new_process),
            mock.patch.dict(os.environ, environment()),
        ):
            return popen_forkserver.Popen(process)


class _Context(context.ForkServerContext):
    Process = _Process


def processes(preload):
    """The multiprocessing context whose processes have GPUs."""
    if is_real():
        return multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    _server.set_forkserver_preload(preload)
    return _Context()
