"""Python programs that use too much. Each is bounded, and ends by itself if its cap fails."""

FORKS = """
import os, time
started, (reader, writer) = 0, os.pipe()
try:
    while started < 60:
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        started += 1
except BlockingIOError:
    time.sleep(2)  # Without a cgroup, the cap is named only if a sample sees it.
print(started)
"""
# Each waits once it is full, so that sampling has its chance however loaded the machine is.
MEMORY = {
    "heap": "hog = b'x' * (200 << 20)",
    # /proc/PID/status shows a process's name, and does not escape a carriage return in it.
    "renamed": "open('/proc/self/comm', 'w').write('\\rVmSwap: x')\nhog = b'x' * (200 << 20)",
    "memfd": "fd = os.memfd_create('hog')\nfor _ in range(200): os.write(fd, bytes(1 << 20))",
}
SPIN = """
import time
began, used = time.monotonic(), time.process_time()
while time.process_time() < used + 0.25: pass
print(0.25 / (time.monotonic() - began))
"""


def limited(**limits):
    return {"process": {"limits": {name.replace("_", "-"): v for name, v in limits.items()}}}
