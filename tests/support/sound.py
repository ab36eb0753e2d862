"""A microphone without hardware: a private PulseAudio server that records what it plays."""

import contextlib
import ctypes.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

RATE, BLOCK = 48000, 960


def program(name):
    return shutil.which(name) or pytest.skip(f"needs the program {name}")


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.02)


@contextlib.contextmanager
def sound_server():
    """The environment in which `paplay` plays into PortAudio's default input."""
    if not ctypes.util.find_library("portaudio"):
        pytest.skip("needs libportaudio2")
    program("paplay")
    with tempfile.TemporaryDirectory() as home:  # a socket's path must be short
        socket = Path(home, "socket")
        Path(home, ".asoundrc").write_text("pcm.!default { type pulse }\n")
        private = dict.fromkeys(["HOME", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"], home)
        private["PULSE_SERVER"] = f"unix:{socket}"
        private["DBUS_SESSION_BUS_ADDRESS"] = private["DBUS_SYSTEM_BUS_ADDRESS"] = "disabled:"
        environment = os.environ | private
        command = [
            *(program("pulseaudio"), "-n", "--exit-idle-time=60", "--use-pid-file=no"),
            *("--realtime=no", "--high-priority=no", "--disable-shm=yes"),
            *("-L", "module-null-sink rate=16000 channels=1 norewinds=1"),
            *("-L", f"module-native-protocol-unix socket={socket} auth-anonymous=1"),
        ]
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
            try:
                wait_until(lambda: socket.exists() or server.poll() is not None)
                assert server.poll() is None, "pulseaudio did not start"
                yield environment
            finally:
                server.kill()


class StereoOnly:
    """A stream of a device that only offers 48 kHz stereo. The test drives its callback."""

    def __init__(self, samplerate, channels, callback, **_):
        if (samplerate, channels) != (RATE, 2):
            raise RuntimeError("Invalid sample rate")
        self.callback, self.position, self.active = callback, 0, False
        sys.modules["sounddevice"].stream = self

    def start(self):
        self.active = True

    def stop(self):
        self.active = False

    close = stop

    def capture(self, blocks, skipped=0, sound=None):
        """Each sample is that of `sound`, or else its own position plus 1."""
        self.position += skipped
        for block in range(blocks):
            places = np.arange(BLOCK) + self.position
            samples = np.float32(places + 1 if sound is None else sound[places])
            times = SimpleNamespace(inputBufferAdcTime=5 + self.position / RATE)
            status = SimpleNamespace(input_overflow=skipped and not block)
            self.callback(np.stack([samples, samples], axis=1), BLOCK, times, status)
            self.position += BLOCK


def pretend_portaudio(monkeypatch):
    """A sounddevice whose devices do on demand what real ones do by accident."""
    cards = [
        {"name": name, "hostapi": 0, "max_input_channels": inputs, "default_samplerate": 48000.0}
        for name, inputs in [("Speakers", 0), ("USB headset", 2), ("USB camera", 2)]
    ]
    module = SimpleNamespace(
        query_devices=lambda: cards,
        query_hostapis=lambda _: {"name": "ALSA"},
        default=SimpleNamespace(device=(2, 0)),
        InputStream=StereoOnly,
        PortAudioError=RuntimeError,
    )
    monkeypatch.setitem(sys.modules, "sounddevice", module)
    return module
