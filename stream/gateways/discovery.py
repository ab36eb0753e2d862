"""Announces Wyoming by multicast DNS (zeroconf), so that Home Assistant finds it."""

import asyncio
import hashlib
import importlib
import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from voxloom.engine import system
from voxloom.stream.extras import needing
from voxloom.stream.gateways.connections import TICK
from voxloom.stream.gateways.inventory import Inventory
from voxloom.stream.net.addresses import Address
from voxloom.stream.net.logs import log

_SERVICE = "_wyoming._tcp.local."
_RETRY = 5.0  # seconds between attempts, since a gateway may start before the network does
_MDNS_GROUP = "224.0.0.251"
_OFF_LINK = "2001:db8::1"  # IPv6's group would give a link-local address, which cannot be used.
_IPV6_ADDR_PREFERENCES, _IPV6_PREFER_SRC_PUBLIC = 72, 2  # from <linux/in6.h>


async def announce(listeners: Sequence[socket.socket], inventory: Inventory) -> None:
    """Announce a server that is bound beyond loopback, and say goodbye when cancelled."""
    bound = [Address(*each.getsockname()[:2]) for each in listeners]
    if not (reachable := [address for address in bound if not address.loopback]):
        return
    address = min(reachable, key=lambda address: (address.ipv6, address.host))
    # Home Assistant asks `describe` at once, and drops a service that lists nothing.
    while not any(offer.transcribes or offer.keywords for offer in inventory.offers):
        await asyncio.sleep(TICK)
    warned = False
    while True:
        try:
            await _respond(address)
        except Exception as error:  # Whatever the cause, the gateway can serve without this.
            if not warned:
                log("not announced", "warning", cause=str(error) or type(error).__name__)
            if isinstance(error, ImportError):
                return
            warned = True
        await asyncio.sleep(_RETRY)


def instance_name(address: Address) -> str:
    """Home Assistant knows a service by this DNS label, so a restart must not change it."""
    host, machine = socket.gethostname(), b""
    with suppress(OSError):  # It tells apart two hosts that have kept their system's default name.
        machine = Path("/etc/machine-id").read_bytes()
    digest = hashlib.sha256(f"voxloom {machine!r} {host!r} {address}".encode()).hexdigest()
    words = re.findall("[a-z0-9]+", host.partition(".")[0].lower()[:32])
    return "-".join(["voxloom", *words, str(address.port), digest[:8]])


async def _respond(address: Address) -> None:
    """Register the service, and answer queries for it until cancelled."""
    with needing("gateway"):  # The import is slow enough to delay calls.
        await asyncio.to_thread(importlib.import_module, "zeroconf.asyncio")
    from zeroconf import InterfaceChoice, IPVersion, NonUniqueNameException, ServiceInfo
    from zeroconf.asyncio import AsyncZeroconf

    # Home Assistant tries one address only, and of several it might take a Docker bridge's.
    host = _outward_host(address) if address.wildcard else address.host
    name = instance_name(address)
    service = ServiceInfo(
        _SERVICE, f"{name}.{_SERVICE}", address.port, server=f"{name}.local.", addresses=[host]
    )
    interfaces = InterfaceChoice.All if address.wildcard else [host]
    version = IPVersion.All if address.ipv6 else IPVersion.V4Only
    try:
        responder = AsyncZeroconf(interfaces, ip_version=version)
    except OSError as error:
        raise OSError(f"cannot use UDP port 5353: {error.strerror}") from None
    async with responder:
        try:
            await (await responder.async_register_service(service))
        except NonUniqueNameException:
            raise OSError(f"another host announces {name}: change a host name or port") from None
        log("announced", name=name, host=host, port=address.port)
        await asyncio.Future()


def _outward_host(wildcard: Address) -> str:
    """This host's address on its default route. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET6 if wildcard.ipv6 else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        if wildcard.ipv6 and system.LINUX:  # A temporary address would soon expire.
            probe.setsockopt(socket.IPPROTO_IPV6, _IPV6_ADDR_PREFERENCES, _IPV6_PREFER_SRC_PUBLIC)
        with suppress(OSError):
            probe.connect((_OFF_LINK if wildcard.ipv6 else _MDNS_GROUP, 5353))
        found = ipaddress.ip_address(probe.getsockname()[0])
    if found.is_unspecified or found.is_loopback or found.is_link_local:
        raise OSError("this host has no default route: give --wyoming one of its addresses")
    return str(found)
