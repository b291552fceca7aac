"""Give one target long inputs, under caps: PYTHONPATH=tests python -m fuzz.repeat NAME [COUNT]

Each is a seed in which a few bytes are repeated. The kernel ends the process if one takes over 5 s
of CPU time, and the last line printed says which. Past 1 GiB, it gets a MemoryError.
"""

import random
import resource
import signal
import sys

from fuzz import files, patterns, streams, trees  # noqa: F401
from fuzz.targets import TARGETS

name, count = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 300
function, seeds = TARGETS[name]
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
chance = random.Random(name)
for _ in range(count):
    seed = chance.choice(seeds)
    start = chance.randrange(len(seed))
    piece = seed[start : start + chance.choice([1, 1, 2, 3, 8, 30])]
    times = (64 << 10) // len(piece)
    print(f"{seed[:start]!r} + {piece!r} * {times} + {seed[start:]!r}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 5)
    function(seed[:start] + piece * times + seed[start:])
