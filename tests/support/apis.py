"""The makers' own SDKs, pointed at a gateway on loopback."""

import io
import os
import signal
import threading

import deepgram
import openai
import soundfile

from support import ctc
from support.gateways import pieces
from support.network import PATIENCE
from support.sound import wait_until
from voxloom.stream.audio.encodings import encode

PAUSE = "." * 20
TALK = ctc.spoken(f".hi you{PAUSE}how are you{PAUSE}")
SAID = ["hi you", "how are you"]
DOUBTFUL = 0.5 * ctc.spoken(f".mat{PAUSE}") + 0.473 * ctc.spoken(f".bat{PAUSE}")
RAW = {"encoding": "linear16", "sample_rate": 8000}
BYTES = encode(TALK, "s16le")


def file_of(samples, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, 8000, subtype, format=format)
    return file.getvalue()


def deepgram_at(gateway, **key):
    http, ws = gateway.url, gateway.url.replace("http", "ws")
    places = deepgram.DeepgramClientEnvironment(base=http, production=ws, agent=ws, agent_rest=http)
    key = key or {"api_key": "any"}
    return deepgram.DeepgramClient(environment=places, timeout=PATIENCE, max_retries=0, **key)


def openai_at(gateway, key="any"):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def listened(client, *steps, size=1600, **options):
    """Every message for these steps, each of which is audio or a function of the connection."""
    with client.listen.v1.connect(**{"model": "nova-3"} | options) as connection:

        def send():
            for step in steps:
                if callable(step):
                    step(connection)
                for piece in () if callable(step) else pieces(step, size):
                    connection.send_media(piece)
            connection.send_close_stream()

        (sender := threading.Thread(target=send)).start()
        messages = list(connection)
        sender.join()
    return messages


def finalize(connection):
    connection.send_finalize()


def results(messages, final=True):
    return [x for x in messages if x.type == "Results" and x.is_final == final]


def text_of(result):
    return result.channel.alternatives[0].transcript


def finals(messages):
    return [text for text in map(text_of, results(messages)) if text]


def kill_busy_worker(served):
    """Returns once a worker has been killed with a stream in it."""
    busy = []
    wait_until(
        lambda: busy.extend(x for x in served.workers().values() if x.free < x.slots) or busy
    )
    os.kill(busy[0].load.pid, signal.SIGKILL)
