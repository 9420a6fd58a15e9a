"""Network namespaces that stand in for machines, joined by veth pairs."""

import contextlib
from dataclasses import dataclass
from typing import Iterator, Optional

from .host import Namespace


@dataclass
class Site:
    """A namespace whose interface `wire` has these addresses."""

    namespace: Namespace
    ipv4: str
    ipv6: str


def _connect(site: Site, far: Namespace, far_name: str, mtu: int) -> None:
    # Duplicate address detection would keep the link-local addresses, and so neighbour discovery, waiting.
    for namespace in site.namespace, far:
        namespace.run("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad")
    site.namespace.run(f"ip link add name wire mtu {mtu} up type veth peer name {far_name} mtu {mtu} netns {far.pid}")
    far.run(f"ip link set {far_name} up")
    _give_addresses(site, "wire")


def _give_addresses(site: Site, interface: str) -> None:
    site.namespace.run(f"ip address add {site.ipv4}/24 dev {interface}; ip address add {site.ipv6}/64 dev {interface}")


@contextlib.contextmanager
def two_sites(mtu: int = 1500, routed: bool = False) -> Iterator[tuple[Site, Site, Optional[Namespace]]]:
    """Gives both, and the router between them if there is one. Its interfaces are `left` and `right`."""
    with Namespace(privileged=True) as one, Namespace(privileged=True, beside=one) as other:
        left = Site(one, "192.0.2.1", "2001:db8::1")
        if not routed:
            right = Site(other, "192.0.2.2", "2001:db8::2")
            _connect(left, other, "wire", mtu)
            _give_addresses(right, "wire")
            yield left, right, None
            return
        right = Site(other, "198.51.100.2", "2001:db8:1::2")
        with Namespace(privileged=True, beside=one) as router:
            router.run("echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding")
            for name, site in ("left", left), ("right", right):
                near = Site(router, site.ipv4[:-1] + "254", site.ipv6[:-1] + "fe")
                _connect(site, router, name, mtu)
                _give_addresses(near, name)
                site.namespace.run(f"ip route add default via {near.ipv4}; ip route add default via {near.ipv6}")
            yield left, right, router
