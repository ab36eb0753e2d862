"""Audio, time and streams."""
