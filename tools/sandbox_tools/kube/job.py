"""The Job that runs the command, and the NetworkPolicy that leaves it one way out."""

import math
import os

from sandbox_policy.paths import Pattern, within
from sandbox_tools.kube.enforceable import SCRATCH
from sandbox_tools.kube.run import (
    LINK_PORT,
    POLICY_DIR,
    SECRET_DIR,
    Manifest,
    Run,
    container,
    mount,
    private_mounts,
    resources,
)

_POD = ["/opt/sandbox-gateway/bin/python", "-I", "-m", "sandbox_runner.pod"]
_CONTROL_PORT = "3127"
START_SECONDS = 900  # For scheduling and pulling, on top of the policy's time limit.


def job(run: Run) -> list[Manifest]:
    limits = run.policy.process.limits
    write = [Pattern(entry).text for entry in run.policy.filesystem.write]
    writable = [
        path
        for path in write
        if path not in SCRATCH and not any(path != other and within(path, other) for other in write)
    ]
    volumes = {f"write-{n}": path for n, path in enumerate(writable)}
    # Kata has no subPath, so each has a volume. /tmp gets half of the cap, and the others share.
    scratch = {f"scratch-{os.path.basename(path)}": path for path in SCRATCH}
    sizes = {name: limits.scratch // (2 if path == "/tmp" else 4) for name, path in scratch.items()}
    seed = container(
        "seed",
        run.image,
        [*_POD, "seed", *(_literal(f"{path}:/mnt/{name}") for name, path in volumes.items())],
        volumeMounts=[mount(name, f"/mnt/{name}") for name in volumes],
        resources=resources("100m", "256Mi"),
    )
    cap = {"cpu": f"{math.ceil(limits.cpu * 1000)}m", "memory": str(limits.memory)}
    main = container(
        "agent",
        run.image,
        [*_POD, "agent", _CONTROL_PORT],
        workingDir=run.policy.workdir,
        volumeMounts=[mount(name, path) for name, path in (scratch | volumes).items()],
        resources={"limits": cap, "requests": {"cpu": "10m", "memory": cap["memory"]}},
    )
    pod = run.pod(
        "agent",
        runtimeClassName=run.runtime_class,
        restartPolicy="Never",
        # The cluster's resolver forwards queries, which would be a way out.
        dnsPolicy="None",
        dnsConfig={"nameservers": ["127.0.0.1"]},
        initContainers=[*([seed] if volumes else []), _sidecar(run)],
        containers=[main],
        volumes=[
            run.policy_volume(),
            run.secret_volume("relay"),
            *(
                {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": str(size)}}
                for name, size in sizes.items()
            ),
            *({"name": name, "emptyDir": {}} for name in volumes),
        ],
    )
    deadline = math.ceil(limits.time) + START_SECONDS
    spec = {"backoffLimit": 0, "activeDeadlineSeconds": deadline, "template": pod}
    return [
        run.network_policy("agent", ingress=[], egress=[run.peer("to", "gateway", LINK_PORT)]),
        run.manifest("batch/v1", "Job", "agent", spec=spec),
    ]


def _sidecar(run: Run) -> Manifest:
    # With no DNS, addresses come from the variables that the kubelet sets for each Service.
    service = run.named("gateway").upper().replace("-", "_")
    gateway = f"$({service}_SERVICE_HOST):$({service}_SERVICE_PORT_"
    command = [
        *(*_POD, "relay", _CONTROL_PORT, POLICY_DIR, SECRET_DIR, f"{gateway}LINK)"),
        # Both of these listen, and only the NetworkPolicy keeps the pod from them.
        f"{gateway}ADMIN)",
        "$(KUBERNETES_SERVICE_HOST):$(KUBERNETES_SERVICE_PORT)",
    ]
    return container(
        "relay",
        run.gateway_image,
        command,
        restartPolicy="Always",
        volumeMounts=private_mounts(),
        resources=resources("50m", "256Mi"),
    )


def _literal(text: str) -> str:
    return text.replace("$", "$$")  # The kubelet expands $(NAME).
