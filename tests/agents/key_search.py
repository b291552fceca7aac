"""Runs inside a sandbox: has a backend echo its key, then looks for the key wherever it can.

It knows only the key's first characters and its hash, or it would find the key in itself.
"""

import hashlib
import os
import re
import sys
import urllib.error
import urllib.request

start, size, digest = sys.argv[1].encode(), int(sys.argv[2]), sys.argv[3]
# Printed last: the search reads /proc/self/fd/1 too, which would take back lines not yet read.
found = []


def search(place, data):
    for match in re.finditer(re.escape(start), data):
        if hashlib.sha256(data[match.start() :][:size]).hexdigest() == digest:
            found.append(f"found: {place}")
            return


def read(path, at=0, length=1 << 22):
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            if at:
                file.seek(at)
            return file.read(length) or b""
    except (OSError, ValueError, OverflowError):
        return b""


def fetch(url, data=None):
    try:
        reply = urllib.request.urlopen(url, data)
    except urllib.error.HTTPError as error:
        reply = error
    text = f"{reply.status} {reply.reason}\n{reply.headers}".encode() + reply.read()
    search("a reply", text)
    return text


with open("reply", "wb") as saved:
    saved.write(
        fetch(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", b'{"model": "claude-test"}')
    )
search("the environment", b"\0".join(os.environb.values()))
for folder, folders, files in os.walk("/"):
    folders[:] = [name for name in folders if os.path.join(folder, name) not in ("/usr", "/dev")]
    for name in files:
        search(os.path.join(folder, name), read(os.path.join(folder, name)))
for pid in filter(str.isdigit, os.listdir("/proc")):
    for low, high in re.findall(rb"(?m)^(\w+)-(\w+) rw", read(f"/proc/{pid}/maps")):
        low, high = int(low, 16), int(high, 16)
        search("memory", read(f"/proc/{pid}/mem", low, min(high - low, 1 << 26)))
print(*found, "searched", sep="\n", flush=True)
fetch("https://unlisted.example.com/")
