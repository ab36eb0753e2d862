"""Folders of CURVE keys, in ZeroMQ's certificate format.

Every party's folder has `own.key_secret` and `server.key`. The server's also has an allow-list for
each role: a folder of public keys.

A server that has a token and no folder uses its user's own key, which only that user can read.
"""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

import zmq
from zmq.auth.certs import create_certificates, load_certificate

from voxloom.engine import system
from voxloom.engine.storage import home, lock
from voxloom.stream.errors import StreamError
from voxloom.stream.net.logs import log

ROLES = "clients", "workers", "subscribers"
SERVER = "server"

_Z85_KEY = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_CACHED = 1.0  # seconds for which an allow-list is not read again


class Keys:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        own = self.folder / "own.key_secret"
        self.public, self.secret = _read(own)
        if not self.secret or zmq.curve_public(self.secret.encode()).decode() != self.public:
            raise StreamError("keys", f"{own}: it holds no secret key that fits its public key")
        self.server, _ = _read(self.folder / "server.key")
        self._lists: dict[str, tuple[float, set[str]]] = {}
        self._reported: set[Path] = set()

    def require_server(self) -> None:
        if self.public != self.server:
            raise StreamError("keys", f"{self.folder} is not the server's folder of keys")

    def allowed(self, role: str) -> set[str]:
        """The keys that are on a role's allow-list now, and our own."""
        if role not in self._lists or time.monotonic() > self._lists[role][0]:
            keys = {self.public}
            for path in (self.folder / role).glob("*.key"):
                try:
                    keys.add(_read(path)[0])
                except StreamError as error:  # One bad file must not lock everybody out.
                    if path not in self._reported:
                        self._reported.add(path)
                        log("key ignored", "warning", cause=str(error))
            self._lists[role] = time.monotonic() + _CACHED, keys
        return self._lists[role][1]


class UserKeys(Keys):
    """One key pair for a server and all its peers, which is the only one that it admits."""

    def __init__(self, secret: str) -> None:
        self.secret = secret
        self.public = self.server = zmq.curve_public(secret.encode()).decode()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UserKeys) and other.secret == self.secret

    def allowed(self, role: str) -> set[str]:
        return {self.public}


def secure(socket: zmq.Socket[bytes], keys: Keys | None) -> None:
    """Give a socket these keys, or none, for its next `bind` or `connect`."""
    socket.curve_server = False  # This also turns CURVE off.
    if keys:
        socket.curve_publickey, socket.curve_secretkey = keys.public.encode(), keys.secret.encode()


def user_key_path() -> Path:
    return system.secret_path(home(), ".key_secret")


def user_keys() -> UserKeys | None:
    """This user's keys, if a server has made them."""
    try:
        return _parsed(user_key_path().read_bytes())
    except OSError:
        return None


def stored(keys: UserKeys) -> UserKeys:
    """This user's stored keys. If those are missing, damaged or exposed, `keys` replace them."""
    (path := user_key_path()).parent.mkdir(parents=True, exist_ok=True)
    flags = os.O_RDWR | os.O_CREAT | system.NO_FOLLOW
    with os.fdopen(os.open(path, flags, 0o600), "r+b", buffering=0) as file:
        # Windows keeps readers out of a locked file, so sound keys are read without the lock.
        with suppress(PermissionError):
            if found := _sound(file):
                return found
        lock(file, wait=True)  # Two servers may start together.
        if found := _sound(file):
            return found
        system.make_private(file)
        if not system.is_private(file):
            raise PermissionError(f"{path} cannot be kept from other users")
        file.seek(0)
        file.write(keys.secret.encode())
        file.truncate()
    return keys


def _sound(file: IO[bytes]) -> UserKeys | None:
    file.seek(0)
    return _parsed(file.read()) if system.is_private(file) else None


def _parsed(secret: bytes) -> UserKeys | None:
    try:
        return UserKeys(secret.decode()) if _Z85_KEY.fullmatch(secret) else None
    except zmq.ZMQError:  # Not every such text is Z85.
        return None


def _read(path: Path) -> tuple[str, str]:
    if not path.is_file():
        raise StreamError("keys", f"{path} is missing: give a folder that `voxloom keys` made")
    try:
        public, secret = load_certificate(path)
    except OSError as error:
        raise StreamError("keys", f"{path}: {error.strerror}") from None
    except (ValueError, IndexError):
        public, secret = b"", None
    if not all(_Z85_KEY.fullmatch(key) for key in (public, secret or public)):
        raise StreamError("keys", f"{path}: it is not a ZeroMQ certificate in plain ASCII")
    return public.decode(), (secret or b"").decode()


def create_server(top: Path) -> Path:
    folder = _create(top / SERVER)
    shutil.copyfile(folder / "own.key", folder / "server.key")
    for role in ROLES:
        (folder / role).mkdir()
    return folder


def create_party(top: Path, name: str, role: str) -> Path:
    """Make a folder of keys to hand to a party, and put its key on the server's list."""
    server = Keys(top / SERVER).folder
    folder = _create(top / name)
    shutil.copyfile(server / "server.key", folder / "server.key")
    (server / role).mkdir(exist_ok=True)
    shutil.copyfile(folder / "own.key", server / role / f"{name}.key")
    return folder


def _create(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True)  # This raises rather than replace keys.
    _, secret = create_certificates(folder, "own")
    Path(secret).chmod(0o600)
    return folder
