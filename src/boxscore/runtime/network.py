"""The network interface that training workers use to reach each other."""

import ipaddress
import socket


def find_interface(host: str) -> str | None:
    """Return the name of the local interface that has the address of `host`, or None if none has it."""
    import psutil

    host_addresses = {ipaddress.ip_address(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            is_ip_address = entry.family in (socket.AF_INET, socket.AF_INET6)
            if is_ip_address and ipaddress.ip_address(entry.address) in host_addresses:
                return name
    return None
