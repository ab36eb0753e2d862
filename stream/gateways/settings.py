"""What a gateway is told. It needs none of the `gateway` extra, so that commands can check it."""

import ssl

import msgspec

from voxloom.stream.errors import StreamError
from voxloom.stream.gateways.access import AccessPolicy
from voxloom.stream.net.addresses import Address

MAX_UPLOAD = 2 << 30  # bytes, unless another limit is given
PROCESS_CONNECTIONS = 8192  # of each process, unless a limit for all is given


class GatewaySettings(msgspec.Struct, frozen=True, kw_only=True):
    http: Address | None = None
    wyoming: Address | None = None
    audiosocket: Address | None = None
    model: str | None = None  # for calls that name none
    access: AccessPolicy = AccessPolicy()
    tls_cert: str | None = None
    tls_key: str | None = None
    return_audio: bool = False
    languages: tuple[str, ...] = ("en",)
    vosk_rate: int = 8000
    max_connections: int | None = None  # in all processes together
    max_upload: int = MAX_UPLOAD
    peer_timeout: float = 60  # seconds, as is the next
    drain_timeout: float = 5

    def ports(self) -> dict[str, Address]:
        named = {"http": self.http, "wyoming": self.wyoming, "audiosocket": self.audiosocket}
        return {name: address for name, address in named.items() if address}

    def addresses(self) -> list[str]:
        """Where it listens, as people write it."""
        secure = {"http": "https"} if self.tls_cert else {}
        return [
            str(x).replace("tcp", secure.get(name, name), 1) for name, x in self.ports().items()
        ]

    def guard(self, insecure: bool) -> None:
        """Refuse to let strangers in, unless that is asked for."""
        if insecure:
            return
        token = self.access.token
        if self.http and not (self.http.loopback or (self.tls_cert and token)):
            cause = f"--http {self.http.host} is not a loopback address"
            raise StreamError("insecure", f"{cause}: give --tls-cert and --token, or --insecure")
        for option, address in ("wyoming", self.wyoming), ("audiosocket", self.audiosocket):
            if address and (token or not address.loopback):
                beyond = f"{address.host} is not a loopback address"
                cause = "would admit peers that lack the token" if address.loopback else beyond
                remedy = "the protocol has no authentication, so it needs --insecure"
                raise StreamError("insecure", f"--{option} {cause}: {remedy}")

    def tls(self) -> ssl.SSLContext | None:
        if self.tls_cert is None:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        # A client that reads and writes in two threads can lose its request as a ticket arrives.
        context.num_tickets = 0
        try:  # Without a password, OpenSSL would prompt for one.
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
        except OSError as error:
            files = " and ".join(filter(None, (self.tls_cert, self.tls_key)))
            needs = "a certificate and its unencrypted key, as PEM"
            raise StreamError("keys", f"{files}: TLS needs {needs} ({error.strerror})") from None
        return context
