"""Keeps a waiting request's client and its proxies from giving up on a silent stream.

This package runs in each HTTP server process. `middleware.py` watches the connection,
`reply.py` writes to it, and `protocols.py` defines the keep-alive that each API's
clients accept. Schedulers list their streams in heartbeats (`heartbeats.py`), and
`liveness.py` stops the keep-alives of a stream that no scheduler lists.
"""
