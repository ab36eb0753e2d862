"""What a model is: one step of one stream, as nodes over cells. Start at `nodes`."""
