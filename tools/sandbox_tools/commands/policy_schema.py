"""Print the JSON Schema of a policy file, for an editor to complete and check it.

examples:
  sandbox-gateway policy schema > policy.schema.json
  # and, on a policy's first line:  # yaml-language-server: $schema=policy.schema.json
"""

import argparse
import json

from sandbox_tools.authoring.schema import schema


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    print(json.dumps(schema(), indent=2))
    return 0
