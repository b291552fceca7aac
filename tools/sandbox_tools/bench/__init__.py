"""`sandbox-gateway bench`. It talks only to servers that it starts, on loopback.

Each part yields samples into one `Figures`. Contestants take turns within every round, because a
shared machine's speed drifts by more than most of the differences measured here.
"""
