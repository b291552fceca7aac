"""Convert sandbox-runtime settings or an OpenShell policy, and list what was not carried over.

A right with no exact counterpart is narrowed or left out. A limit that no policy here can state,
such as OpenShell's `binaries`, gets a warning; --strict leaves out the rights that it limited.

examples:
  sandbox-gateway policy import ~/.srt-settings.json -o sandbox-policy.yaml
  sandbox-gateway policy import --strict openshell-policy.yaml
"""

import argparse
import os

from sandbox_policy.load.loader import parse_policy
from sandbox_tools.authoring import output
from sandbox_tools.authoring.peers.source import carry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="F")
    parser.add_argument("--strict", action="store_true", help="carry nothing that needs a warning")
    output.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    draft = carry(args.file, strict=args.strict)
    text = draft.text(os.path.basename(args.file))
    parse_policy(text, name="the imported policy")
    output.save(text, args.output, force=args.force)
    for line in draft.report():
        output.tell(line)
    return 0
