"""The audit log: JSON lines that several processes append to one file.

Each writer keeps its own hash chain and ends it with a closing record. A closing record can name
the last hashes of other chains, so the one hash that a run or a gateway prints covers them all.
Each line also states the least offset at which it can stand, which ties the chains to one order.
"""
