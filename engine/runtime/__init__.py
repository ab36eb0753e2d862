"""Running a graph over many slots. Start at `engine`."""
