"""Clients of a server that take audio from other protocols."""
