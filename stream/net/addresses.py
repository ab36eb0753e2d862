"""TCP addresses, and the four ports of a server."""

import ipaddress
import random
import re
import socket
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

from voxloom.stream.errors import StreamError

DEFAULT = "tcp://127.0.0.1:5555"

_FORM = re.compile(r"(?:tcp://)?(?:\[([0-9a-fA-F:.]+)\]|(\w[\w.-]*|\*)):(\d{1,5}|\*)", re.ASCII)
_ALIASES = {"localhost": "127.0.0.1", "*": "0.0.0.0"}
_chosen = deque[int](maxlen=64)  # These ports look free until their processes have started.


class Port(IntEnum):
    """How far above a server's own port each of its sockets is."""

    CLIENTS = 0
    WORKERS = 1
    PUBLISHERS = 2
    SUBSCRIBERS = 3


@dataclass(frozen=True)
class Address:
    host: str
    port: int  # 0: any that is free

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _FORM.fullmatch(text)
        port = int(match[3].replace("*", "0")) if match else 0
        if not match or port > 65535:
            raise StreamError("address", f"{text!r} is not an address like {DEFAULT}")
        host = match[1] or match[2]
        return cls(_ALIASES.get(host.lower(), host), port)

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if self.ipv6 else f"tcp://{self.host}:{self.port}"

    @property
    def ipv6(self) -> bool:
        return ":" in self.host

    @property
    def loopback(self) -> bool:
        """Whether it is a loopback address. A name is not, since it may resolve to anything."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    @property
    def wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def above(self, step: int) -> Self:
        if self.port + step > 65535:
            raise StreamError("address", f"{self} is too high: {step} more ports must follow it")
        return replace(self, port=self.port + step)

    def local(self) -> Self:
        """Where this host reaches a socket that is bound here."""
        return replace(self, host="::1" if self.ipv6 else "127.0.0.1") if self.wildcard else self

    def with_free_ports(self) -> Self:
        """This host with four free ports in a row, below those that systems hand out."""
        family = socket.AF_INET6 if self.ipv6 else socket.AF_INET
        for first in random.SystemRandom().sample(range(10_000, 32_000, len(Port)), 100):
            if first in _chosen:
                continue
            with suppress(OSError), ExitStack() as probes:
                for step in Port:
                    probes.enter_context(socket.socket(family)).bind((self.host, first + step))
                _chosen.append(first)
                return replace(self, port=first)
        raise StreamError("address", f"found no free ports on {self.host}: is it this host?")


def advertised(bind: Address, host: str | None, server: Address) -> Address:
    """Where the clients of `server` will be told to find a worker that listens at `bind`."""
    if host is not None:
        bracketed = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
        try:
            return Address.parse(f"{bracketed}:{bind.port}")
        except StreamError:
            cause = f"--advertise takes a host alone, not {host!r}"
    elif bind.wildcard:
        cause = f"clients cannot connect to {bind.host}: give --advertise HOST"
    elif bind.loopback and not server.loopback:
        cure = "give --bind with this host's address"
        cause = f"the clients of {server} could not reach {bind.host}: {cure}"
    else:
        return bind
    raise StreamError("address", cause)
