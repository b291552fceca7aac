"""Bedrock, Vertex and Azure, and the keys that their own libraries make.

A cloud carries one of the plain APIs under another path, with the model in that path. `call` and
`dialects` restate such a call in the plain API's terms, so that the same checks judge it. `login`
runs outside the worker, for the porter; `key` holds what it found, and `sigv4` signs with that.
"""
