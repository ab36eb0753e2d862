"""A microphone without hardware: a private PulseAudio server that records what it plays."""

import contextlib
import ctypes.util
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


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
