"""Print the code that makes a shell complete our commands.

examples:
  eval "$(sandbox-gateway completion bash)"      # in ~/.bashrc; likewise zsh
  sandbox-gateway completion fish > ~/.config/fish/conf.d/sandbox-gateway.fish
"""

import argparse

from argcomplete.shell_integration import shellcode


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def run(args: argparse.Namespace) -> int:
    for program in ("sandbox-gateway", "sandbox-run"):
        print(shellcode([program], shell=args.shell))
    return 0
