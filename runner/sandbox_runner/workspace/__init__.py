"""The files that a sandbox sees.

The host plans, and the sandbox's first process plays the plan:

    tree.prepare     on the host: grants, then guards, become one list of `mounts.Mount`
    Tree.handoff     that list as a message; started by root, with every source idmapped
    enter.enter      in pid 1, with capabilities: play the list, then pivot_root
    landlock.restrict    the same rights again, as a second layer
    Tree.watch       on the host, during the run: a save by rename detaches a mount
    Tree.report      on the host, at exit: new files that the host would run or trust

A *grant* shows a host path. A *guard* takes something back inside a grant: a mask hides a path, a
read-only mount protects it, and a pin keeps each ancestor from being renamed away.

Whatever lies under a writable grant may have been made by an earlier, hostile run. So the host
follows no link there, runs no program from there, and opens only regular files.
"""
