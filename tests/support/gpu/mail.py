"""Carries the simulated NCCL's bytes between the processes of one host.

A message is a header on a Unix socket, and a file in memory that travels with it. So sending never waits for the
receiver, and no thread is needed that an abort would leave behind.
"""

import json
import os
import select
import socket
from contextlib import suppress
from typing import NamedTuple

import torch

_MAX_HEADER = 2**16


class Message(NamedTuple):
    header: dict
    payload: torch.Tensor  # of bytes


class Mail:
    """One connection to each rank and one from it, this rank included. Each keeps its messages in order."""

    def __init__(self, store, rank, size):
        attempt = store.add(f"attempts/{rank}", 1)  # the store may have outlived an earlier group of this name
        self._outgoing = {}
        self._incoming = {}
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind("")  # the kernel picks a name, which leaves no file behind
            listener.listen(size)
            store.set(f"address/{attempt}/{rank}", listener.getsockname().hex())
            for peer in range(size):
                address = bytes.fromhex(store.get(f"address/{attempt}/{peer}").decode())
                self._outgoing[peer] = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                self._outgoing[peer].connect(address)
                self._outgoing[peer].send(str(rank).encode())
            for _ in range(size):
                connection, _ = listener.accept()
                self._incoming[int(connection.recv(_MAX_HEADER))] = connection

    def send(self, peers, header, parts):
        """The payload is the concatenation of `parts`, as they are now."""
        encoded = json.dumps(header).encode()
        with open(os.memfd_create("collective"), "wb") as file:
            for part in parts:
                file.write(part.numpy())
            file.flush()
            for peer in peers:
                with suppress(ConnectionError):  # NCCL's launch does not notice that a peer has died
                    socket.send_fds(self._outgoing[peer], [encoded], [file.fileno()])

    def receive(self, peer, seconds):
        """The peer's next message, or None if it has not come in that time. A dead peer looks like a slow one."""
        incoming = select.poll()
        if peer in self._incoming:
            incoming.register(self._incoming[peer], select.POLLIN)
        if not incoming.poll(1000 * seconds):
            return None
        encoded, descriptors, _, _ = socket.recv_fds(self._incoming[peer], _MAX_HEADER, 1)
        if not encoded:
            self._incoming.pop(peer).close()
            return None
        (descriptor,) = descriptors
        payload = torch.empty(os.fstat(descriptor).st_size, dtype=torch.uint8)
        done = 0
        while done < len(payload):
            done += os.preadv(descriptor, [payload.numpy()[done:]], done)  # the receivers share the file's position
        os.close(descriptor)
        return Message(json.loads(encoded), payload)

    def close(self):
        for connection in (*self._outgoing.values(), *self._incoming.values()):
            connection.close()
        self._incoming.clear()

    __del__ = close
