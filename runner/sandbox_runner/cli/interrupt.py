"""End as a program does that Ctrl-C has killed, so that a shell's loop ends too."""

import os
import signal


def die_of_interrupt(whole_job: bool = False) -> int:
    """A shell takes an exit with 130 to mean that the key was dealt with, and goes on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(0 if whole_job else os.getpid(), signal.SIGINT)
    return 128 + signal.SIGINT  # A container's pid 1 survives it.
