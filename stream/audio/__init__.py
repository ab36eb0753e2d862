"""Samples in: files, pipes, the microphone, encodings and rates."""
