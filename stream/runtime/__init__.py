"""Running streams: their slots, the turn that serves them, and the hub."""
