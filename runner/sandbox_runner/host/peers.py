"""Whom each end of a control socket talks to, since any user can bind or dial an abstract name."""

import os
import socket

from sandbox_gateway.link.shared import is_outside, peer_of


def is_this_user(sock: socket.socket) -> bool:
    """The same uid in the same user namespace. OSError if the peer has gone."""
    pid, uid = peer_of(sock)
    return uid == os.geteuid() and is_outside(pid)
