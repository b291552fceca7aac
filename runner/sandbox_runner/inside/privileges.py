"""Give up every privilege, for good. The only module that uses python-prctl, which is GPL-3."""

import itertools
from collections.abc import Sequence

import prctl


def drop_privileges(keep: Sequence[int] = ()) -> None:
    """Leave this process and all it starts with no capability but `keep`, and no way to gain one.

    Call it last among the steps that need a capability, and after any change of uid, which
    would make the process dumpable again.
    """
    if prctl.cap_effective.setpcap:
        # By number, so that a capability newer than python-prctl goes too.
        for capability in itertools.filterfalse(keep.__contains__, itertools.count()):
            try:
                prctl.capbset_drop(capability)
            except (OSError, ValueError):
                break
    # The ambient set empties with the permitted one. The escape checklist reads them all back.
    prctl.cap_effective.limit(*keep)
    prctl.cap_inheritable.limit()
    prctl.cap_permitted.limit(*keep)
    prctl.set_no_new_privs(1)
    # Commands share init's uid: this keeps them out of its memory and descriptors.
    prctl.set_dumpable(0)
