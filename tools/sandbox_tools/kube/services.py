"""The run's gateway replicas, and the Valkey in which they share a budget."""

from sandbox_policy.sealed import Policy
from sandbox_tools.kube.run import (
    ADMIN_PORT,
    HOME,
    LINK_PORT,
    POLICY_DIR,
    SECRET_DIR,
    VALKEY_PORT,
    Manifest,
    Run,
    container,
    mount,
    private_mounts,
    resources,
)


def key_variables(policy: Policy) -> list[str]:
    """The entries that the gateway's Secret of real keys must hold."""
    return sorted({key.env for key in policy.keys if key.env})


def gateway(run: Run) -> list[Manifest]:
    env = [_from_secret(name, run.named("keys"), name) for name in key_variables(run.policy)]
    if run.policy.inference.backends:
        env.append(_from_secret("SANDBOX_GATEWAY_VALKEY", run.named("valkey"), "url"))
    command = [
        *("/opt/sandbox-gateway/bin/sandbox-gateway", "serve"),
        *(f"--policy={POLICY_DIR}/policy.yaml", f"--ca-dir={SECRET_DIR}"),
        *(f"--client-ca={SECRET_DIR}/client-ca.pem", f"--remote=0.0.0.0:{LINK_PORT}"),
        *(f"--admin=0.0.0.0:{ADMIN_PORT}", "--audit-log=/dev/stdout", "--socket=/tmp/gateway.sock"),
    ]
    server = container(
        "gateway",
        run.gateway_image,
        command,
        # The policy's `.` and `~` must resolve as they did when it was sealed.
        workingDir=run.policy.workdir,
        env=[{"name": "HOME", "value": HOME}, *env],
        readinessProbe={"httpGet": {"path": "/healthz", "port": ADMIN_PORT}, "periodSeconds": 2},
        volumeMounts=[*private_mounts(), mount("tmp", "/tmp")],
        resources=resources("100m", "512Mi"),
    )
    volumes = [run.policy_volume(), run.secret_volume("gateway"), {"name": "tmp", "emptyDir": {}}]
    # The admin port takes any caller, so that the checklist's probe tests the Job's own policy.
    ingress = [run.peer("from", "agent", LINK_PORT), {"ports": [{"port": ADMIN_PORT}]}]
    ports = {"link": LINK_PORT, "admin": ADMIN_PORT}
    return _service(run, "gateway", server, volumes, ports, run.replicas, ingress=ingress)


def valkey(run: Run) -> list[Manifest]:
    server = container(
        "valkey",
        run.valkey_image,
        ["valkey-server", f"{SECRET_DIR}/valkey.conf"],
        readinessProbe={"tcpSocket": {"port": VALKEY_PORT}, "periodSeconds": 2},
        volumeMounts=[mount("secret", SECRET_DIR, readOnly=True), mount("data", "/data")],
        resources=resources("20m", "64Mi"),
    )
    volumes = [run.secret_volume("valkey"), {"name": "data", "emptyDir": {}}]
    ingress = [run.peer("from", "gateway", VALKEY_PORT)]
    ports = {"valkey": VALKEY_PORT}
    return _service(run, "valkey", server, volumes, ports, 1, ingress=ingress, egress=[])


def _service(
    run: Run,
    part: str,
    server: Manifest,
    volumes: list[Manifest],
    ports: dict[str, int],
    replicas: int,
    **directions: list[Manifest],
) -> list[Manifest]:
    service = {
        "selector": run.labels(part),
        "sessionAffinity": "ClientIP",  # A sandbox's link and its requests go to one replica.
        "ports": [{"name": name, "port": port} for name, port in ports.items()],
    }
    deployment = {
        "replicas": replicas,
        "selector": {"matchLabels": run.labels(part)},
        "template": run.pod(part, enableServiceLinks=False, containers=[server], volumes=volumes),
    }
    return [
        run.network_policy(part, **directions),
        run.manifest("v1", "Service", part, spec=service),
        run.manifest("apps/v1", "Deployment", part, spec=deployment),
    ]


def _from_secret(name: str, secret: str, key: str) -> Manifest:
    return {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
