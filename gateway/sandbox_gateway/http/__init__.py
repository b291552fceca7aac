"""HTTP as plain values. Nothing here does I/O.

messages.py has the request and the refusal, and framing.py every check on fields. chunked.py,
replies.py and hello.py read a chunked body, a reply's head and a TLS hello. screen.py takes a
request to its canonical form and its decisions, and answers.py writes the gateway's own replies.
"""
