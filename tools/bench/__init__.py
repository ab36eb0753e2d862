"""What `voxloom bench calls` sizes a server with."""
