"""`network.leaks`: a finder of secrets in what leaves. It catches accidents, and is no bound.

    spellings   the expressions for a value's end, and how to read back the rest
    finder      matches those, or the shapes of keys, in one piece of text
    unpack      inflates the compressed parts of a body
    search      runs finders over a stream, in short steps
    lookout     one sandbox's finders, what a finding does, and its removal from events

No file is read here. The values and the shapes come over the link, or from `serve` as it starts.
"""
