"""What runs in the containers of a Kubernetes Job written by `sandbox-gateway kube`.

`seed` fills the writable volumes from the image. `relay` holds the policy and the client key, and
carries the pod's proxy connections to the gateway. `agent` is pid 1 beside the command: it runs the
escape checklist, then starts the command. The last two talk over one loopback connection, made
before the command exists; if it breaks, the run ends.
"""
