"""The gateways' protocols with no socket and no server: their sessions run on a local hub."""

import asyncio

from voxloom.stream import StreamError
from voxloom.stream.gateways.handlers import Peer
from voxloom.stream.gateways.sessions import ClientPool


class _Awaited:
    """An object whose methods are coroutines."""

    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        async def call(*arguments, **options):
            return getattr(self._inner, name)(*arguments, **options)

        return call


class _Stream(_Awaited):
    def __init__(self, inner, client):
        super().__init__(inner)
        self._client, self._aborted = client, False

    async def abort(self):
        self._aborted = True
        self._inner.abort()

    async def run(self, audio):
        while self._client.stalled and not self._aborted:
            await asyncio.sleep(0)
        return self._inner.run(audio)

    async def feed(self, audio, timeout):
        while True:
            try:
                return self._inner.feed(audio, 0)
            except StreamError as error:
                if error.code != "overflow" or timeout == 0:
                    raise
            await asyncio.sleep(0)


class HubClient(_Awaited):
    """A hub in place of a server."""

    stalled = False

    async def open(self, *arguments, live=None, **options):
        stream = self._inner.open(*arguments, **options)
        await asyncio.sleep(0)  # as a server's answer takes time
        return _Stream(stream, self)

    async def poll(self, timeout):
        await asyncio.sleep(0)
        return {} if self.stalled else self._inner.poll()


class Recorder(Peer):
    """A peer that keeps what it is sent."""

    def __init__(self):
        self.sent, self.error, self.closed = [], None, asyncio.Event()

    def send(self, message, text=False):
        self.sent.append(message)

    def respond(self, response):
        self.sent.append(response)

    def close(self, error=None):
        assert not self.closed.is_set()
        self.error = error
        self.closed.set()


def converse(pipeline, make, talk, offers=(), **hub):
    """Give `talk` the handler that `make(pool, peer)` gives, then hang up. Returns the peer.

    `pipeline` runs every model, unless it is a dictionary of them by name.
    """

    def connect(name, **_):
        return HubClient((pipeline[name] if isinstance(pipeline, dict) else pipeline).hub(**hub))

    async def run():
        async with ClientPool(connect) as pool:
            pool.inventory.offers, peer = list(offers), Recorder()
            talk(handler := make(pool, peer))
            handler.close()
            await asyncio.wait_for(peer.closed.wait(), 60)
            assert handler.queued <= 1024  # the step that closed it
            return peer

    return asyncio.run(run())
