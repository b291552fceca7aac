"""HTTP as plain values. Nothing here does I/O.

messages.py has the request and the refusal, framing.py every check on fields and framing, and
hello.py the name in a TLS hello. screen.py takes a request to its canonical form and its
decisions, and answers.py writes the gateway's own replies.
"""
