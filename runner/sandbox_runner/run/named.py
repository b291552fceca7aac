"""A run in a named workspace.

The checkout's settings and hooks are the command's, so git runs in it only inside a sandbox: a
second one, with no network, which sees nothing else of the user's.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import BinaryIO

from sandbox_gateway.link.client import LinkError
from sandbox_policy.builtin import builtin_policy
from sandbox_policy.errors import PolicyError
from sandbox_policy.paths import ancestors
from sandbox_policy.sealed import Policy, seal
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import paths
from sandbox_runner.host.git import pattern
from sandbox_runner.plan import heal
from sandbox_runner.run.monitor import Listeners
from sandbox_runner.run.outcome import Outcome
from sandbox_runner.run.supervisor import Options, Supervisor
from sandbox_runner.workspace import branch, checkout, kept, repository
from sandbox_runner.workspace.apply import first_few
from sandbox_runner.workspace.checkout import CheckoutTree
from sandbox_runner.workspace.record import Workspace
from sandbox_runner.workspace.repository import Repository

_NAME = re.compile(r"(?!.*\.lock$)\w[\w-]*(\.[\w-]+)*", re.ASCII)
_LONGEST_NAME = 64
_SECONDS = 300
_MOST_BRANCHES = 1000  # That are read from a sandbox's output, to name the first few.
_LONGEST_STATUS = 16 << 20
_GIT = 'git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false "$@"; }\n'
# Outside a sparse checkout, a tracked file is neither missed, nor committed, nor written. This
# prints the tracked ones.
_HIDE = """
cd "$1" && patterns=$2 && shift 2
list=$(git rev-parse --git-path info/exclude)
mkdir -p "${list%/*}"
printf '\\n%s\\n' "$patterns" >> "$list"
git --literal-pathspecs ls-files -- "$@" | grep . || exit 0
git --literal-pathspecs ls-files -z -- "$@" | git update-index -z --skip-worktree --stdin
list=$(git rev-parse --git-path info/sparse-checkout)
mkdir -p "${list%/*}"
[ -s "$list" ] && [ "$(git config --bool core.sparseCheckout)" = true ] || echo '/*' > "$list"
printf '%s\\n' "$patterns" | sed 's/^/!/; 1s/^/\\n/' >> "$list"
[ "$(git config --bool extensions.worktreeConfig)" = true ] && scope=--worktree || scope=--local
git config $scope core.sparseCheckout true
git config $scope core.sparseCheckoutCone false
git config $scope sparse.expectFilesOutsideOfPatterns true
"""
# HEAD, the branches with commits that neither it nor the user has, an empty line, and the pack.
_PACK = """
head=$(git rev-parse -q --verify HEAD) || [ $? = 1 ]
echo "$head"
tr -d ^ | git cat-file --batch-check='^%(objectname)' | sed '/ missing$/d' > /tmp/known
git for-each-ref --format='%(objectname) %(refname:short)' refs/heads | while read -r id name; do
    grep -q "$id" /tmp/known ||
        [ -z "$(git rev-list -1 --stdin "$id" ${head:+"^$head"} < /tmp/known)" ] || echo "$name"
done | head -n "$1"
echo
{ cat /tmp/known; echo "$head"; } | git pack-objects -q --revs --stdout
"""


def whole_project(policy: Policy, options: Options) -> Policy:
    """From a subfolder too, the built-in policy's checkout is the whole project."""
    if not options.builtin:
        return policy
    _check(options.workspace or "", policy, options)
    top = _repository(policy.workdir).top
    return seal(builtin_policy(top)._replace(workdir=policy.workdir))


class NamedSupervisor(Supervisor):
    def __init__(self, policy: Policy, options: Options, tell: Listeners, outcome: Outcome) -> None:
        self._name = options.workspace or ""
        _check(self._name, policy, options)
        self._repository = _repository(policy.workdir)
        super().__init__(policy, options, tell, outcome)
        self._checkout: Workspace | None = None

    def close(self) -> None:
        """However the run ends, and only when nothing of it is left to write."""
        super().close()
        workspace, self._checkout = self._checkout, None
        if workspace is None:
            return
        try:
            if self._handed_over:
                self._outcome.workspace = workspace.path
                if self.monitor.violation:
                    workspace.update(quarantined=True)
                for sentence in bring_back(workspace)[0]:
                    self._tell.say(sentence)
                show = f"sandbox-gateway workspaces diff {self._name}"
                self._tell.say(f"what is not committed stays in the workspace: see `{show}`")
        finally:
            kept.release(workspace)

    def _new_tree(self, protect: list[str]) -> CheckoutTree:
        workspace = self._checkout = kept.create(self._name)
        found = self._repository
        if is_old := workspace.exists():
            workspace.load()
            if not workspace.is_checkout or workspace.record.workdir != found.top:
                raise SandboxError(
                    f"the name {self._name} is taken, by a copy of {workspace.record.workdir}",
                    f"choose another, or see `sandbox-gateway workspaces diff {self._name}`",
                )
        tree = CheckoutTree(self.policy, workspace, found, protect=protect, run_dir=self.run.path)
        with ExitStack() as undo:
            undo.callback(tree.close)
            if not is_old:
                self._tell.say(f"copying {found.top} for the new workspace {self._name}")
            tree.notices += (_resume if is_old else _begin)(workspace, found, tree)
            undo.pop_all()
        return tree


def bring_back(workspace: Workspace) -> tuple[list[str], bool]:
    """Put new commits on the user's branch. Return sentences, and whether that worked."""
    said: list[str] = []
    try:
        found = _repository(workspace.record.workdir)
        if (seen := branch.digest(workspace, found)) == workspace.record.seen:
            return [], True
        with _git_in(workspace, found) as git:
            out = git.script(_PACK, str(_MOST_BRANCHES), data=branch.known(found))
        with out:  # That sandbox is gone, so nothing changes this or the checkout any more.
            commit = out.readline(100).strip().decode(errors="replace")
            lines = iter(lambda: os.fsdecode(out.readline(5000).strip()), "")
            others = list(itertools.islice(lines, _MOST_BRANCHES + 1))
            if commit and not re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", commit):
                raise SandboxError("its HEAD is no commit")
            if commit:
                said.extend(branch.receive(workspace, found, commit, out))
        workspace.update(seen=seen, staying=others)
    except (LinkError, OSError, PolicyError, SandboxError) as error:
        return [*said, f"the commits of {workspace.name} stay in {workspace.path}: {error}"], False
    said += [kept.QUARANTINED] * bool(said and workspace.record.quarantined)
    stay = "has commits that stay in the workspace: switch to it there to bring them back"
    return said + first_few([f"the branch {name} {stay}" for name in others]), True


def uncommitted(workspace: Workspace) -> set[str]:
    """The paths that the checkout's own git finds changed. A submodule counts as one."""
    found = _repository(workspace.record.workdir)
    script = "git --no-optional-locks status --porcelain -z --no-renames --untracked-files=normal"
    with _git_in(workspace, found) as git, git.script(script) as out:
        entries = os.fsdecode(out.read(_LONGEST_STATUS)).split("\0")
    if entries.pop():  # It was cut short, so any path may be among them.
        return {found.top}
    return {f"{found.top}/{entry[3:].rstrip('/')}" for entry in entries}


def _check(name: str, policy: Policy, options: Options) -> None:
    if len(name) > _LONGEST_NAME or not _NAME.fullmatch(name):
        raise SandboxError(
            f"{name[:80]!r} cannot name a workspace and its branch",
            f"use at most {_LONGEST_NAME} letters, digits, - and _, such as `fix-login`",
        )
    if policy.runtime != "namespaces":
        raise SandboxError(
            f"runtime: {policy.runtime} cannot give a named workspace",
            "use runtime: namespaces, or --review",
        )
    if heal.copy_on_write(policy):
        raise SandboxError(
            "on-violation: rebuild cannot take a named workspace back to its first files",
            "use on-violation: quarantine",
        )
    if options.patch or options.review or options.throwaway or options.base:
        raise SandboxError(
            "a named workspace is a copy already, so it takes no review, patch or other copy",
            f"run without that, then `sandbox-gateway workspaces diff {name}`",
        )


def _repository(workdir: str) -> Repository:
    if found := repository.find(os.path.realpath(workdir)):
        return found
    raise SandboxError(
        f"{workdir} is in no git checkout of yours, or its repository does not know it",
        "run `git init` or `git worktree repair`, or use --review",
    )


def _begin(workspace: Workspace, found: Repository, tree: CheckoutTree) -> list[str]:
    notices = tree.fill()
    with _git_in(workspace, found) as git:
        notices += git.hide(sorted(tree.hidden))
        # Once, or every `git status` would read each file until one could write the index.
        script = "git update-index -q --refresh >&2 || true; git rev-parse -q --verify HEAD || true"
        with git.script(script) as out:
            start = out.readline(100).strip().decode()
    workspace.begin(
        tree,
        kind="checkout",
        workdir=found.top,
        layers={found.top: f"root{found.top}"},
        hidden=sorted(tree.hidden),
        trusted=sorted({*tree.guards.trusted, *filter(None, [tree.policy.source])}),
        searched=tree.policy.filesystem.absent,
        skip_ignored=True,
        seen=branch.digest(workspace, found),
        start=start,
    )
    tree.make_mount_points()
    return notices


def _resume(workspace: Workspace, found: Repository, tree: CheckoutTree) -> list[str]:
    moved = tree.hide_more()
    notices = first_few(
        [f"{p} is hidden now, and was moved to {workspace.path}/hidden" for p in moved]
    )
    if new := {*moved, *tree.make_mount_points()}:
        with _git_in(workspace, found) as git:
            notices += git.hide(sorted(new))
    record, absent = workspace.record, tree.policy.filesystem.absent
    if not (tree.hidden.issubset(record.hidden) and set(absent).issubset(record.searched)):
        hidden, searched = tree.hidden.union(record.hidden), {*absent, *record.searched}
        workspace.update(hidden=sorted(hidden), searched=sorted(searched))
    return notices + [kept.QUARANTINED] * workspace.record.quarantined


class _Git(Supervisor):
    """The second sandbox."""

    def __init__(self, workspace: Workspace, found: Repository) -> None:
        self._checkout, self._repository = workspace, found
        quiet = Listeners(lambda _: None)
        super().__init__(builtin_policy(found.top), Options(builtin=True), quiet, Outcome())

    def hide(self, hidden: Sequence[str]) -> list[str]:
        """Have git pass over these paths. Return a sentence for each that it tracks."""
        copy, trees = checkout.root(self._checkout), dict[str, list[str]]()
        for path in hidden:
            tree = next((up for up in ancestors(path) if paths.status(f"{copy}{up}/.git")), None)
            if tree and "/.git/" not in path:
                trees.setdefault(tree, []).append(path)
        tracked = []
        for tree, found in trees.items():
            lines = "\n".join(pattern(tree, path) for path in found)
            names = [path[len(tree) + 1 :] for path in found]
            with self.script(_HIDE, tree, lines, *names) as out:
                tracked += [
                    f"{tree}/{name}" for name in os.fsdecode(out.read(1 << 20)).splitlines()
                ]
        why = "is hidden, but git tracks it: what was committed or staged of it can be read"
        return first_few([f"{path} {why}" for path in tracked])

    def script(self, text: str, *words: str, data: bytes = b"") -> BinaryIO:
        """Run a shell script, and return its output in a file, which the caller closes."""
        with ExitStack() as stack, ExitStack() as undo:
            folder = self._checkout.path
            given, errors = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in "ie")
            out = undo.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder))
            os.pwrite(given.fileno(), data, 0)
            stdio = [file.fileno() for file in (given, out, errors)]
            with self.spawn(stdio, argv=["sh", "-ec", _GIT + text, "sh", *words]) as request:
                answer = request.wait(_SECONDS)
            if not answer or answer.get("status") != 0:
                said = " ".join(os.fsdecode(os.pread(errors.fileno(), 400, 0)).split())
                raise SandboxError(f"git failed in the workspace: {said}")
            out.seek(0)
            undo.pop_all()
            return out

    def _new_tree(self, protect: list[str]) -> CheckoutTree:
        return CheckoutTree(
            self.policy, self._checkout, self._repository, protect=protect, run_dir=self.run.path
        )


@contextmanager
def _git_in(workspace: Workspace, found: Repository) -> Iterator[_Git]:
    with closing(_Git(workspace, found)) as git:
        git.build()
        git.hand_over()
        yield git
