"""`age=` and `lock=`: which packages may come in.

gate      the checks on one request, in their order
lock      a download must be in the sealed lock file, and have its hash
dates     a download must be old enough, by an index that the policy names
listing   an index's reply is held, and goes on without what is too young
hiding    the formats of those replies. No I/O
own       a request that the gateway makes, through the sandbox's own pipeline
"""
