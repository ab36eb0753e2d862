"""A hub whose streams run on a server, and a reader of what they publish."""
