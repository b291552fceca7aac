"""The Kubernetes manifests of one sealed run.

    Job:  seed, then   init ── loopback ── sidecar ══ mutual TLS ══ gateway Deployment ── upstreams
                       (pid 1 probes,       (holds the policy              │
                        then starts CMD)     and the client key)         Valkey

`sandbox_runner.pod` is what runs in the Job's three containers.
"""
