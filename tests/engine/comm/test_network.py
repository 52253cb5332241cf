"""The interface of the gloo groups. Other nodes are mocks, and nothing leaves loopback."""

import os
import socket
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from lightning_fsdp_ext.engine.comm import network
from lightning_fsdp_ext.engine.world import World
from tests.support.checkpoints import run_ranks
from tests.support.commands import LOOPBACK


def choice_of_node(number, store, main_name_is, patch):
    """One of two nodes, each with loopback, a bridge that leads nowhere, and the cluster's network."""
    addresses = {"lo": "127.0.0.1", "docker0": "198.51.100.1", f"ens{number}": f"192.0.2.{number + 1}"}
    routes = {"127": addresses["lo"], "192": addresses[f"ens{number}"]}
    listed = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    patch.setattr(psutil, "net_if_addrs", lambda: listed)
    patch.setattr(network, "source_address", lambda host: routes.get(host.replace("main", main_name_is)[:3], ""))
    return network.choose_interface(store, number, 2)


@pytest.mark.parametrize(
    ("on_first", "on_last", "expected"),
    [
        ("192.0.2.1", "192.0.2.1", ["ens0", "ens1"]),
        ("127.0.1.1", "192.0.2.1", ["ens0", "ens1"]),  # Ubuntu's /etc/hosts has the node's own name so.
        ("127.0.0.1", "127.0.0.1", ["lo", "lo"]),
        ("unknown", "unknown", [None, None]),
    ],
)
def test_each_node_takes_the_interface_that_leads_to_the_others(on_first, on_last, expected, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "main")
    monkeypatch.delenv(network.INTERFACE, raising=False)
    store = dist.HashStore()
    last = choice_of_node(1, store, on_last, monkeypatch)
    assert [choice_of_node(0, store, on_first, monkeypatch), last] == expected


def test_the_users_choice_on_one_node_counts_there(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "main")
    monkeypatch.setenv(network.INTERFACE, "ib0")
    store = dist.HashStore()
    assert choice_of_node(1, store, "192.0.2.1", monkeypatch) == "ib0"
    monkeypatch.delenv(network.INTERFACE)
    assert choice_of_node(0, store, "127.0.1.1", monkeypatch) == "ens0"


def _connect():
    os.environ[network.INTERFACE] = "no_such_name"
    with pytest.raises(RuntimeError, match=r"cannot connect over gloo.*interface no_such_name.*exact name"):
        World(None)

    del os.environ[network.INTERFACE]
    new_group = dist.new_group

    def on_loopback(**options):
        assert os.environ[network.INTERFACE] == LOOPBACK
        return new_group(**options)

    dist.new_group = on_loopback
    assert World(None).control.all_reduce_max([dist.get_rank()]) == [1]
    assert network.INTERFACE not in os.environ
    dist.barrier()


def test_real_ranks_name_a_wrong_interface_and_find_the_right_one(tmp_path):
    assert run_ranks(_connect, 2, tmp_path) == [0, 0]


def test_a_name_that_does_not_resolve_has_no_route(monkeypatch):
    def unknown(*args, **kwargs):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert network.source_address("main") == ""
