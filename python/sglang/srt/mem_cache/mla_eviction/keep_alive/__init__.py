"""Keeps a waiting request's client and its proxies from giving up on a silent stream.

It runs in each HTTP server process. `middleware.py` watches the connection, `reply.py`
writes to it, and `protocols.py` has what each API's clients accept. `liveness.py`
withholds keep-alives from a stream that no scheduler names in its `heartbeats.py`.
"""
