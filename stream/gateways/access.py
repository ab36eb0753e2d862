"""Who may use the HTTP port: the token, a browser's origin, and Twilio's signature."""

import base64
import hmac
import ipaddress
import re
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

import msgspec


class AccessPolicy(msgspec.Struct, frozen=True):
    token: str | None = None
    origins: tuple[str, ...] = ()  # of other sites' pages; "*" is any
    twilio_secret: str | None = None
    public_url: str | None = None  # where a proxy or a tunnel makes this port appear

    def admits(self, token: str | None) -> bool:
        return self.token is None or _same(token or "", self.token)

    def grant(self, seconds: float) -> str:
        """Make a token that holds for so long, at any gateway that has this one's."""
        return self._signed_expiry(str(round(1000 * (time.time() + seconds))))

    def granted(self, token: str) -> bool:
        expiry = token.partition(".")[0]
        return _same(token, self._signed_expiry(expiry)) and 1000 * time.time() < int(expiry)

    def _signed_expiry(self, expiry: str) -> str:
        return f"{expiry}.{hmac.digest(_bytes(self.token or ''), _bytes(expiry), 'sha256').hex()}"

    def allows(self, origin: str, host: str) -> bool:
        """Whether a page from there may connect, having asked for this host."""
        listed = [*self.origins, *filter(None, [self.public_url])]
        if "*" in listed or _site(origin) in map(_site, listed):
            return True
        # Any site can point a name of its own at this machine. Only a token tells them from ours.
        page = urlsplit(origin.lower())
        return page.netloc == host.lower() and (self.token is not None or _fixed(page.hostname))

    def signed(self, signature: str, host: str, path: str) -> bool:
        """Whether Twilio has signed the address that it asked for."""
        secret = (self.twilio_secret or "").encode()
        return any(
            _same(signature, base64.b64encode(hmac.digest(secret, _bytes(url), digest)).decode())
            for url in self._spellings(host, path)
            for digest in ("sha1", "sha256")
        )

    def _spellings(self, host: str, path: str) -> Iterator[str]:
        """A request does not show how its address was written, which is what was signed.

        Twilio may sign it with its port or without, so its own validator tries both.
        """
        if self.public_url:
            public = urlsplit(self.public_url)
            host, path = public.netloc, public.path.rstrip("/") + path
        bare = re.sub(r":\d+$", "", host)
        ported = [host] if host != bare else [f"{bare}:443", f"{bare}:80"]
        for scheme in "wss", "ws", "https":
            for place in bare, *ported:
                yield from (f"{scheme}://{place}{path}{slash}" for slash in ("", "/"))


def _site(url: str) -> tuple[str, str]:
    parts = urlsplit(url.lower())
    scheme = parts.scheme.replace("ws", "http")
    usual = {"http": ":80", "https": ":443"}.get(scheme, "")
    return scheme, parts.netloc.removesuffix(usual) or parts.path


def _fixed(host: str | None) -> bool:
    """Whether nobody can make this name mean another machine."""
    try:
        return host == "localhost" or bool(ipaddress.ip_address(host or ""))
    except ValueError:
        return False


def _same(given: str, right: str) -> bool:
    return hmac.compare_digest(_bytes(given), _bytes(right))


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
