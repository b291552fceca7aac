"""The data path: everything between a client's socket and an upstream's.

A `Session` (session.py) is one sandbox's share of the gateway. It joins parts that each own their
state: listeners.py accepts, connections.py counts and sweeps what is open, verdicts.py records
refusals and cuts off, memory.py counts bytes, and pool.py keeps the upstream connections.

intake.py finds out what a new connection is: a CONNECT, TLS, plain HTTP or a tunnel. A client
side (client_h1.py, client_h2.py) then starts one `Exchange` (pipeline.py) for each request:

    parse -> canonical form -> decide -> inspect -> check the address -> forward -> audit

The first three are in the http and policy packages, and the rest follow in forwarding.py.
Inspection (inspection.py has the seam) is the only stage that may wait, for a body, a budget or a
person. dialer.py resolves, checks and dials. An upstream side (upstream_h1.py, upstream_h2.py)
sends the request and hands the reply back through the exchange.

All of it runs in protocol callbacks. A request that finds a pooled connection and needs no
inspection creates no task, future or timer, and costs one write each way. Under load, outbox.py
makes those writes back to back.
"""
