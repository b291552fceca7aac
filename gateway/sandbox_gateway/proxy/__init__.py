"""The data path: everything between a client's socket and an upstream's.

A `Session` (session.py) is one sandbox's share of the gateway. It accepts connections, and
intake.py finds out what each one is: a CONNECT, TLS, plain HTTP or a tunnel. A client side
(client_h1.py, client_h2.py) then turns bytes into `Request`s and starts one `Exchange`
(pipeline.py) for each. Whatever the protocol, an exchange runs the same stages:

    parse -> canonical form -> decide -> hold -> check the address -> forward -> audit

The first three are in screen.py and the policy package. A hold (holding.py has the seam) is the
only stage that may wait, for a body, a budget or a person. dialer.py resolves, checks and dials;
pool.py keeps the connections; an upstream side (upstream_h1.py, upstream_h2.py) sends the request
and hands the reply back through the exchange.

All of it runs in protocol callbacks. A request that finds a pooled connection and needs no hold
creates no task, future or timer, and costs one write each way.
"""
