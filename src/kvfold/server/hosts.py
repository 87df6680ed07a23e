"""The names that a server answers to.

A web page can point its own name at 127.0.0.1 (DNS rebinding), and its browser will then let it read a local server.
Such a request still has the page's name in its `Host` header.
"""

import ipaddress
import re

ANY_HOST = "*"

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+?)\.?)(?::[0-9]*)?", re.IGNORECASE | re.ASCII)


def host_name(host: str) -> str | None:
    """The name or the address in a `Host` header, in lower case and without its port. None if it is malformed."""
    found = _HOST.fullmatch(host)
    return (found["address"] or found["name"]).lower() if found else None


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def cannot_be_rebound(name: str) -> bool:
    """No name server has a say in where an address or a name under `localhost` leads."""
    return is_address(name) or name.rpartition(".")[2] == "localhost"
