"""What the supervisor does on the host: find the facts for `plan`, and watch from outside.

`files` confines a sandbox's files. A *grant* shows a host path (`grants`). A *guard* takes part of
it back (`guards`): a mask hides a path, a read-only mount protects it, and a pin keeps an ancestor
from being renamed away. `watch` keeps the guards in place, and `unguarded` reports at exit.
`limits` caps the processes, with `cgroups` or else by `sampling`. `refusals` answers refused calls.

Whatever lies under a writable grant may have been made by an earlier, hostile run. So the host
follows no link there, runs no program from there, and opens only regular files (`paths`).
"""
