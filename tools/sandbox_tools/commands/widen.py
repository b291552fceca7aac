"""Show what this folder's last run was refused as a policy diff, and on a yes, start it again.

The rules go into the run's policy file. The new sandbox has the same arguments, workspace and
home, and Claude Code or Codex resumes its conversation. If more of the file than its rules has
changed since that run, nothing is added, and the diff is of the file as it is.
Exit 1 if nothing is widened.

examples:
  sandbox-gateway widen
  sandbox-gateway widen 5b1e0c9a77d2 --host '*.example.com'
"""

import argparse
import difflib
import json
import os
import shlex
import shutil
import sys
from collections import Counter
from fnmatch import fnmatchcase

from sandbox_gateway.link.audit.reader import read_events
from sandbox_policy.errors import PolicyError, printable
from sandbox_policy.load.loader import parse_policy
from sandbox_policy.load.project import Worktree
from sandbox_policy.load.source import read_text
from sandbox_policy.sealed import Policy, from_json, to_json
from sandbox_runner.cli.arguments import parse
from sandbox_runner.cli.confirm import PLAIN, confirmed
from sandbox_runner.host import last_runs, rundir, store
from sandbox_runner.host.ceilings import held
from sandbox_runner.host.worktree import believed
from sandbox_runner.run.outputs import open_output, refuse_planted_links
from sandbox_tools.authoring import document
from sandbox_tools.authoring.diff import widenings
from sandbox_tools.authoring.resume import resumed
from sandbox_tools.authoring.suggest import Suggestion, suggest
from sandbox_tools.reports.events import host_of

_MOST_RULES = 20  # Past this, one could hide among the rest.
_LONGEST_RULE = 400
_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="the run, as its summary names it")
    parser.add_argument("--host", metavar="GLOB", help="add rules for these hosts only")


def run(args: argparse.Namespace) -> int:
    if not (os.isatty(0) and os.isatty(1)):
        fix = "in a script, use `policy suggest` and `policy diff`"
        raise PolicyError("widen takes its yes only from a terminal", fix)
    last = last_runs.find(os.getcwd(), args.id or "")
    if last is None:
        cause = f"there is no refused run {args.id or 'to widen'} in this folder"
        raise PolicyError(cause, "run this in the folder where you ran `sandbox-run`")
    beside = (os.path.dirname(each) for each in (os.path.realpath(sys.argv[0]), sys.executable))
    if not (program := shutil.which("sandbox-run", path=os.pathsep.join(beside))):
        raise PolicyError("sandbox-run is not installed beside this command", "install it again")
    old, flags = from_json(last.sealed), parse(last.arguments)
    if flags.patch_out and os.path.isfile(flags.patch_out) and os.path.getsize(flags.patch_out):
        cause = f"a new run would write over {flags.patch_out}"
        raise PolicyError(cause, "apply or move that patch first")
    path = last.source or os.path.join(store.directory("widened-v1"), f"{last.sandbox}.yaml")
    before = _text_of(last.source, old)
    current = _bound(_sealed(before, path), flags.ceiling) if last.source else old
    # With several agents under one policy, each widening changes the rules for the others.
    may_add = _without_rules(current) == _without_rules(old)
    found = _suggest(last, current, args.host) if may_add else Suggestion([], Counter())
    text = document.add_rules(before, found.rules) if found.rules else before
    asked = _sealed(text, path)
    new = _bound(asked, flags.ceiling)

    print(PLAIN, end="")
    if current.digest != old.digest:
        so = "" if may_add else ", so no rule is added to it"
        _say(f"{path} has changed since that run{so}:", *_edits(old, current))
    for line, times in found.left.most_common(_SHOWN):
        _say(f"no rule for {times}x {line[:200]}")
    if not (wider := widenings(old, new)):
        _say(f"Nothing to widen. Edit {last.source or 'a policy of your own'}, and run this again.")
        return 1
    for key, example, was, now in wider:
        _say(f"+ {key}: {example}", f"    was: {was}", f"    now: {now}")
    if found.rules:
        _say("", f"The sandbox chose these URLs. To add to {path}:")
        _say(*(f"  {rule}  # {rule.note}" for rule in found.rules))
    arguments = _arguments(last, flags.command, new, path)
    _say("", f"Then: sandbox-run {shlex.join(arguments)}")
    if not new.filesystem.home:
        _say("Its home starts empty, with no conversation: set filesystem.home to keep one.")
    if not confirmed("widen and start"):
        _say("Nothing was changed.")
        return 1

    if found.rules:
        _write(path, before, text, last, old)
    os.unlink(last_runs.path_of(last.sandbox))
    sys.stdout.flush()
    # The run reads the file for itself, and stops if it is no longer what was shown.
    return os.execve(
        program, [program, *arguments], os.environ | {"SANDBOX_RUN_SEAL": asked.digest}
    )


def _sealed(text: str, path: str) -> Policy:
    """As `sandbox-run` will seal it in this folder, which may be a subfolder or a worktree."""
    found = believed(os.getcwd())
    policy = parse_policy(text, name=path, worktree=found and Worktree(*found))
    return policy._replace(source=path)


def _bound(policy: Policy, ceiling: str | None) -> Policy:
    """As it will run. What the last run's seal holds is under its ceilings too."""
    return held(policy, rundir.ceilings(ceiling))


def _without_rules(policy: Policy) -> object:
    sealed = json.loads(to_json(policy))
    sealed["network"]["rules"] = []
    return sealed


def _text_of(source: str | None, policy: Policy) -> str:
    if source is None:
        # In a workspace, it is the whole project, which may lie above the working directory.
        write = [os.path.relpath(path, policy.workdir) for path in policy.filesystem.write]
        filesystem = {"read": list(policy.filesystem.read), "write": write}
        process = {"env": list(policy.process.env)}
        return document.write(document.blank(filesystem=filesystem, process=process))
    if not os.path.isfile(source):
        raise PolicyError(f"that run's policy, {source}, is not a file", "run it again from one")
    return read_text(source).replace("\r\n", "\n")


def _suggest(last: last_runs.Run, policy: Policy, host: str | None) -> Suggestion:
    own = (event for event in read_events(last.log) if event.get("sandbox") == last.sandbox)
    found = suggest((e for e in own if fnmatchcase(host_of(e), (host or "*").lower())), policy)
    if len(found.rules) > _MOST_RULES or any(len(rule) > _LONGEST_RULE for rule in found.rules):
        raise PolicyError(
            f"that run asks for {len(found.rules)} rules, too many or too long to review here",
            f"choose with --host, or see `sandbox-gateway policy suggest {shlex.quote(last.log)}`",
        )
    return found


def _edits(old: Policy, new: Policy) -> list[str]:
    """Every change to the seal, widening or not, since a sandbox may have made it."""
    texts = (json.dumps(json.loads(to_json(each)), indent=1).split("\n") for each in (old, new))
    lines = list(difflib.unified_diff(next(texts), next(texts), lineterm="", n=2))[2:]
    if len(lines) > 4 * _MOST_RULES or any(len(line) > _LONGEST_RULE for line in lines):
        cause = "the policy has changed too much since that run to review here"
        raise PolicyError(cause, "read it, and start `sandbox-run` yourself")
    return [f"  {line}" for line in lines]


def _arguments(last: last_runs.Run, command: list[str], policy: Policy, path: str) -> list[str]:
    flags = last.arguments[: -len(command)]
    named = [] if last.source else ["--policy", path]
    return [*named, *flags, *(resumed(command) if policy.filesystem.home else command)]


def _write(path: str, before: str, text: str, last: last_runs.Run, policy: Policy) -> None:
    """In place, as other runs hide this very file. So its old text is put somewhere safe first."""
    refuse_planted_links(path, policy)
    if _text_of(last.source, policy) != before:
        raise PolicyError(f"{path} changed while you were reading", "run this again")
    with open(last_runs.path_of(last.sandbox, "yaml"), "w", encoding="utf-8") as copy:
        copy.write(before)
    _say(f"The policy as it was is in {copy.name}.")
    with open_output(path, policy) as file:
        file.write(text.encode())


def _say(*lines: str) -> None:
    print("\n".join(map(printable, lines)))
