"""A hub whose streams run on a server, and a reader of what they publish.

A call passes from `blocking` or `asynchronous` through `requests` to the `core`, which has no I/O.
The core holds a `machine` for each stream and a `table` of their audio and results. Only
`io_thread` has its sockets.
"""
