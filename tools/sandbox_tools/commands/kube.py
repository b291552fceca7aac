"""Write the Kubernetes manifests for one sealed run of CMD.

The output holds the run's own CA key, and no real key: those go in a Secret that you create, with
the command that is printed. A policy key that a pod cannot enforce is an error.

examples:
  sandbox-gateway kube policy.yaml --image my-agent:1 -- python agent.py | kubectl create -f -
  sandbox-gateway kube policy.yaml --runtime-class kata-fc --name eval-7 -- make test
"""

import argparse
import os
import re
import secrets
import sys

from sandbox_policy.errors import PolicyError

_CLASSES = {"namespaces": "gvisor", "gvisor": "gvisor", "microvm": "kata-qemu"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("policy", metavar="F", help="the policy file")
    add("argv", nargs="+", metavar="CMD", help="the command and its arguments, after --")
    add("--image", help="the agent's, built on the gateway's (default: the gateway's own)")
    add("--gateway-image", default="sandbox-gateway", metavar="IMAGE", help="from Containerfile")
    add("--valkey-image", default="valkey/valkey:8", metavar="IMAGE")
    add("--name", type=_name, help="the start of every object's name (default: a random one)")
    add("--namespace", type=_name, help="default: that of kubectl's context")
    add("--workdir", default="/workspace", metavar="DIR", help="the policy's `.`, in the image")
    add("--replicas", type=int, default=2, metavar="N", help="of the gateway (default 2)")
    add(
        "--runtime-class",
        metavar="NAME",
        help="gvisor, kata-qemu or kata-fc (default: kata-qemu for a microvm, else gvisor)",
    )


def run(args: argparse.Namespace) -> int:
    import yaml  # noqa: PLC0415

    from sandbox_policy.load.document import Document  # noqa: PLC0415
    from sandbox_policy.load.loader import parse_policy  # noqa: PLC0415
    from sandbox_policy.load.source import read_text  # noqa: PLC0415
    from sandbox_runner.host import rundir  # noqa: PLC0415
    from sandbox_tools.kube import enforceable, services  # noqa: PLC0415
    from sandbox_tools.kube.manifests import manifests  # noqa: PLC0415
    from sandbox_tools.kube.run import HOME, Run  # noqa: PLC0415

    if args.replicas < 1 or not os.path.isabs(args.workdir):
        raise PolicyError("an option is out of range", "give --replicas 1 or more, --workdir /DIR")
    for ceiling in rundir.ceilings():
        cause = "this machine's ceiling binds every run, and a pod cannot enforce it"
        raise PolicyError(cause, "write the manifests on a machine that has none", ceiling)
    text, host = read_text(args.policy), dict(os.environ)
    os.environ["HOME"] = HOME  # In a pod's policy, `~` is the pod's.
    policy = parse_policy(text, name=args.policy, workdir=args.workdir)
    for place, cause, fix in enforceable.faults(policy):
        raise Document(text, args.policy).error_at(place, f"{'.'.join(place)}: {cause}", fix)
    passed = {name: host[name] for name in policy.process.env if name in host and name != "HOME"}
    plan = Run(
        name=args.name or f"sandbox-{secrets.token_hex(4)}",
        namespace=args.namespace,
        policy=policy,
        policy_text=text,
        argv=args.argv,
        env=passed | dict(policy.process.values),
        image=args.image or args.gateway_image,
        gateway_image=args.gateway_image,
        valkey_image=args.valkey_image,
        runtime_class=_runtime_class(policy.runtime, args.runtime_class),
        replicas=args.replicas,
    )
    yaml.safe_dump_all(manifests(plan), sys.stdout, sort_keys=False)
    if names := services.key_variables(policy):
        words = ["kubectl", *(["-n", args.namespace] if args.namespace else [])]
        words += ["create secret generic", plan.named("keys")]
        words += [f'--from-file={name}=<(printf %s "${name}")' for name in names]
        print(f"The gateway waits for its keys:\n  {' '.join(words)}", file=sys.stderr)
    return 0


def _runtime_class(runtime: str, chosen: str | None) -> str:
    """A class's name is all that can be checked here, so a policy's runtime must show in it."""
    marks = {"gvisor": "gvisor|runsc", "microvm": "kata"}
    if chosen and not re.search(marks.get(runtime, "|".join(marks.values())), chosen):
        raise PolicyError(
            f"the RuntimeClass {chosen!r} is not known to give what `runtime: {runtime}` needs",
            f"use one with {marks.get(runtime, 'gvisor|kata').replace('|', ' or ')} in its name",
        )
    return chosen or _CLASSES[runtime]


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-z]([a-z0-9-]{0,48}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError("use up to 50 lower-case letters, digits and dashes")
    return text
