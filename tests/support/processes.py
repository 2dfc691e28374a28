"""What a tree of processes holds and listens on."""

import time
from contextlib import suppress
from ipaddress import ip_address

import psutil


def family_of(pid):
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def units_of(pid):
    """Ray names a process for the call that it is in."""
    found = []
    for process in filter(is_running, family_of(pid)):
        with suppress(psutil.NoSuchProcess):
            found += [process] * ("UnitActor.serve" in " ".join(process.cmdline()))
    return found


def listeners(processes):
    """(process's name, address, whether that is a loopback address) of each open port."""
    found = []
    for process in filter(is_running, processes):
        for socket in process.net_connections("inet"):
            if not socket.raddr:
                address = ip_address(socket.laddr.ip.removeprefix("::ffff:"))
                found.append((process.name(), socket.laddr, address.is_loopback))
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
