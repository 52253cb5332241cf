"""Chooses the network interface on which the ranks reach each other over gloo.

gloo by itself binds to what the host's name resolves to. That is loopback on stock Ubuntu and often on Kubernetes, so
a job on several nodes would fail where NCCL, which looks at the interfaces, works.

Invariant: unless the user has chosen, each rank uses the interface by which its node reaches another node of the job.
For example, with MASTER_ADDR=10.0.0.1, a node whose route to that address starts at 10.0.0.2 on eth0 uses eth0.
"""

import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

INTERFACE = "GLOO_SOCKET_IFNAME"
_LAST_RANKS_ADDRESS = "fsdp_ext/address of the last rank"
_ANY_PORT = 9  # A route does not depend on the port, and nothing is sent to it.


def choose_interface(store: dist.Store, rank: int, size: int) -> str | None:
    """The user's choice, or else the interface that routes to MASTER_ADDR. None leaves the choice to gloo."""
    address = source_address(os.environ.get("MASTER_ADDR", ""))
    if rank == size - 1:  # even if the user has chosen on this node, since another node may wait for the address
        store.set(_LAST_RANKS_ADDRESS, address)
    if chosen := os.environ.get(INTERFACE):
        return chosen
    if address and ipaddress.ip_address(address).is_loopback:
        # The main node may resolve its own name to loopback. If there are other nodes, the last rank is on one.
        address = source_address(store.get(_LAST_RANKS_ADDRESS).decode())
    if not address:
        return None
    for interface, entries in psutil.net_if_addrs().items():
        if any(_without_scope(entry.address) == address for entry in entries):
            return interface
    return None


def source_address(host: str) -> str:
    """This node's address on its route to `host`, or "" if there is none."""
    if not host:
        return ""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except OSError:
        return ""
    for family, kind, _, _, target in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # For UDP this looks up the route, and sends nothing.
                return _without_scope(probe.getsockname()[0])
        except OSError:
            continue  # The name may have an IPv6 address on a node that has no IPv6.
    return ""


def cannot_connect(interface: str | None, error: BaseException) -> RuntimeError:
    used = f"the interface {interface}" if interface else "the address that its host name resolves to"
    return RuntimeError(
        f"The ranks cannot connect over gloo, for which rank {dist.get_rank()} uses {used}. Unless another rank has "
        f"failed, set {INTERFACE} on each node to the exact name of an interface that the others reach by TCP, such "
        f"as eth0. gloo says: {error}"
    )


def _without_scope(address: str) -> str:
    """An IPv6 address may end in `%eth0`."""
    return address.partition("%")[0]
