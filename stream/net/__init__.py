"""Streams over ZeroMQ. docs/protocol.md specifies what travels."""
