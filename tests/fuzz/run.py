"""Fuzz one target with coverage guidance: PYTHONPATH=tests python -m fuzz.run NAME SECONDS DIR

SECONDS are of CPU time, so a busy machine takes longer and tests no less. DIR keeps the corpus,
and any input that fails: by an error, by taking over 10 s, or by taking the process past 1 GiB.
"""

import os
import sys
import time
from pathlib import Path

import atheris

OURS = ["sandbox_gateway", "sandbox_policy", "sandbox_runner", "sandbox_tools"]
with atheris.instrument_imports(include=OURS):
    from fuzz import files, patterns, streams, trees  # noqa: F401
    from fuzz.targets import TARGETS

name, seconds, folder = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
function, seeds = TARGETS[name]
folder.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds):
    (folder / f"seed-{number}").write_bytes(seed)
runs, end = 0, time.process_time() + seconds


def one(data):
    global runs
    runs += 1
    function(data)
    if time.process_time() > end:
        print(f"{name}: {runs} inputs in {seconds:g} s, no fault", flush=True)
        os._exit(0)  # libFuzzer offers no way to stop on CPU time.


caps = ["-max_len=3000", "-timeout=10", "-rss_limit_mb=1024"]
atheris.Setup([name, str(folder), *caps, f"-artifact_prefix={folder}/"], one)
atheris.Fuzz()
