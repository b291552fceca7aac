"""One life cycle for `sandbox-run` and `Sandbox`. A `Supervisor` takes these steps:

    build       `launch` starts the gateway and the boundary. They are given a log, the files
                and the limits, and init comes up
    probe       init tries the nine escapes, while the gateway dials nothing
    hand over   only if all nine failed. The time limit starts, and commands may be spawned
    heal        `monitor` watches from a thread. On a violation that `plan.heal` does not merely
                log, it cuts the network, and `quarantine` saves the evidence. A rebuild is the
                same steps once more, within what is left of the time limit
    end         stop the sandbox, report on it, keep its log, settle a copy's changes, free all

The caller brings the commands, and `Listeners` for what is to be said. Nothing here prints.
"""
