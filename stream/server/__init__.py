"""What holds a server together: its coordinator, and the processes that it keeps running."""
