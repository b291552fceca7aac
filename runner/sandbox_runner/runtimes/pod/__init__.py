"""What runs in the containers of a Kubernetes Job written by `sandbox-gateway kube`.

`seed` fills the writable volumes from the image. `boot` is pid 1 beside the command: it confines
itself and serves as init. Its supervisor is the sidecar (`run.sidecar`), which has the policy and
the client key. They talk over one loopback connection, made before the command exists; if it
breaks, the run ends.
"""
