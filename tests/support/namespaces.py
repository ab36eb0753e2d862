"""Hosts of a test's own, as network namespaces that reach nothing but one another."""

import contextlib
import secrets
import subprocess

import pytest

from support.sound import program


def ip(command):
    subprocess.run([program("ip"), *command.split()], check=True, capture_output=True)


def inside(host):
    return ["ip", "netns", "exec", host]


@contextlib.contextmanager
def namespaces(count, connect):
    """Their names, once `connect` has been given those and has joined them."""
    names = [f"voxloom-{secrets.token_hex(4)}" for _ in range(count)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
                ip(f"-n {name} link set lo up")
            connect(*names)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs to make network namespaces and firewalls: {error.stderr.decode()}")
        yield names
