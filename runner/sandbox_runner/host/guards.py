"""Decide what to take back from the grants: what is hidden, and what is read-only."""

import os
import stat
from collections.abc import Iterable, Sequence

from sandbox_policy.paths import Pattern, ancestors, nearest, outermost, within
from sandbox_policy.protected import WORKTREES
from sandbox_policy.sealed import Policy
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, paths, sockets, trusted
from sandbox_runner.host.grants import Grants
from sandbox_runner.plan import layout
from sandbox_runner.plan.mounts import Mount
from sandbox_runner.plan.rights import is_system


class Guards:
    """Read-only paths go into `grants.rights`, where the deepest entry wins. The rest is here."""

    def __init__(
        self, policy: Policy, grants: Grants, private: Iterable[str], roots: Sequence[str]
    ) -> None:
        """`private` are the runner's own files. `roots` are further trees that appear at /."""
        self._grants, self.rights = grants, grants.rights
        self._root = policy.process.root  # It can open a directory without changing its mode.
        self.hidden: set[str] = set()
        self.secret: set[str] = set()  # If one of these is uncovered, the run ends.
        self.replaced: dict[str, str] = {}
        self.configs: dict[str, git.Config] = {}
        self.protected: set[str] = set()  # Read-only by `protect`, and not by the policy.
        self.trusted: set[str] = set()  # Protected, or would be if they existed.
        self.ours: list[str] = []  # Parts of our installation that a write grant covers.
        self.notices: list[str] = []
        self.links: set[str] = set()
        self.work_trees: set[str] = set()
        self.made: list[str] = []  # Folders to make for the run, and remove if they stay empty.
        self.private: set[str] = set()  # Keys, and our own files.
        self.fixed: set[str] = set()  # What the next run trusts.

        tops = [path for path, write in grants.rights.items() if write or not is_system(path)]
        self.survey = trusted.Survey(filter(paths.is_directory, tops))
        self.work_trees.update(self.survey.work_trees)
        self._absent(policy)
        self._own_files(policy, private)
        if roots:
            from sandbox_runner.host import beneath  # noqa: PLC0415

            self.hidden |= beneath.hidden(policy.filesystem, roots, self.private)
        self._git_settings()
        self._worktree_folders()
        for path in sorted(self.survey.trusted):
            self.protect(path)
        for path in self.survey.closed:
            self._close(path)
        self.reserved: set[str] = set()
        if self.survey.git_directories or self.survey.work_trees:
            from sandbox_runner.host import reserved  # noqa: PLC0415

            self.reserved = {
                path
                for path in reserved.names(self.survey)
                if grants.writable(path) and path not in grants.named
                if not os.path.lexists(path)
            }
        self.table = sockets.Table(grants.covers)
        self.sockets = {*self.table.new(), *sockets.live(self.survey.special)}

    def protect(self, path: str, entries: bool = True) -> None:
        """Keep `path`, and every link on the way to it, as it is, unless `write` names it."""
        found = paths.resolve(path)
        if not self._grants.named.isdisjoint((path, found.path)):
            return
        self.links.update(found.links)
        self.trusted.add(found.path)
        if found.links and self._grants.rights.get(found.path):
            return  # A planted link must not make the whole workspace read-only.
        if self._grants.writable(found.path):
            self.protected.add(found.path)
        self._read_only(found.path)
        if entries and self._grants.covers(found.path):  # A hook is often a link to a script.
            for prefix, _, inner in paths.walk(found.path, lambda _: None):
                for link in [prefix + entry.name for entry in inner if entry.is_symlink()]:
                    self.protect(link, entries=False)
                break

    def mounts(self) -> list[Mount]:
        """The guards, in the order in which they are played."""
        grants, hidden = self._grants, outermost(self.hidden)
        steps, sealed = [], set[str]()
        by_tree: dict[str, list[str]] = {}
        for path in hidden:
            tree = nearest(os.path.dirname(path), self.work_trees)
            if tree and grants.covers(path) and not within(path, f"{tree}/.git"):
                by_tree.setdefault(tree, []).append(path)
        for tree, masks in by_tree.items():
            from sandbox_runner.host.git_index import skip_masks  # noqa: PLC0415

            covers, exposed = skip_masks(tree, masks)
            if all(step.kind != "cover" or grants.covers(step.path) for step in covers):
                steps += covers
            sealed |= {path for path in exposed if grants.writable(path)}
        steps += [Mount("file", path, text=text) for path, text in self.replaced.items()]
        steps = [step for step in steps if not nearest(step.path, self.hidden)]

        steps += layout.pins(grants, set(hidden), self.links)
        # git will not add a file that it cannot open.
        steps += [Mount("seal" if path in sealed else "mask", path) for path in hidden]
        return steps + [Mount("mask", path) for path in sorted(self.sockets - self.hidden)]

    def _absent(self, policy: Policy) -> None:
        grants = self._grants
        patterns = [Pattern(entry) for entry in policy.filesystem.absent]
        literal = [pattern.base for pattern in patterns if not pattern.parts]
        wild = [pattern for pattern in patterns if pattern.parts]
        for path in literal + paths.search(wild, grants.rights, self._close):
            self.hide(path, secret=True)

    def _own_files(self, policy: Policy, private: Iterable[str]) -> None:
        for key in policy.keys:
            if key.file:
                self.hide(key.file, secret=True)
                self.private.add(paths.resolve(key.file).path)
            if key.cloud:
                from sandbox_policy.logins import login_places  # noqa: PLC0415

                for path in login_places(key):
                    self.hide(path, secret=True)
                    self.private.add(paths.resolve(path).path)
            for word in key.command:
                if os.path.isfile(path := os.path.join(policy.workdir, word)):
                    self._fix(path)
        for path in map(os.path.abspath, private):
            self.private.add(real := paths.resolve(path).path)
            tree = nearest(real, self.work_trees)
            # A tracked policy is in git's history anyway, and a mask would break stash and rebase.
            is_policy = policy.source and real == os.path.realpath(policy.source)
            if is_policy and tree and _is_tracked(real, tree):
                self._fix(path)
            else:
                self.links.update(paths.resolve(path).links)
                self.hide(real, secret=False)
        installation = trusted.installation()
        self.ours = outermost(filter(self._grants.writable, installation))
        base = (policy.filesystem.rootfs, policy.filesystem.image)
        for path in (*installation, *(it for it in base if it and it.startswith("/"))):
            self._fix(path if os.path.lexists(path) else path.partition(":")[0])
        if trust := os.environ.get("SSL_CERT_FILE"):
            self._fix(os.path.abspath(trust))

    def _git_settings(self) -> None:
        grants = self._grants
        places = {
            directory: os.path.dirname(directory) for directory in self.survey.git_directories
        }
        todo = [
            (f"{directory}/{name}", tree)
            for directory, tree in places.items()
            for name in ("config", "config.worktree")
        ]
        todo += [(path, grants.workdir) for path in git.user_configs()]
        todo.append((git.SYSTEM_CONFIG, grants.workdir))
        while todo:
            spelled, tree = todo.pop()
            path = paths.resolve(spelled).path
            self.protect(spelled)
            if path in self.configs or not (grants.covers(path) and paths.status(path)):
                continue
            config = self.configs[path] = git.examine(path)
            if config.problem:
                self.notices.append(f"{config.problem}, so it is empty inside")
            if config.work_tree:  # A submodule, however deep it lies.
                tree = paths.resolve(os.path.join(os.path.dirname(path), config.work_tree)).path
                self.work_trees.add(tree)
                if not paths.is_directory(f"{tree}/.git"):
                    self.protect(f"{tree}/.git")
            todo += [(include, tree) for include in config.includes]
            for value in filter(None, config.runs):
                self.protect(os.path.join(tree, os.path.expanduser(value)))
            if config.scrubbed is None or nearest(path, self.hidden):
                continue
            if grants.writable(path):
                raise SandboxError(
                    f"{path} holds a token or a password, and the policy makes it writable",
                    "take the secret out of that file, or the file out of filesystem.write",
                )
            self.replaced[path] = config.scrubbed
            self.secret.add(path)
        stores = [f"{directory}/credentials" for directory in places]
        stores += map(os.path.expanduser, git.CREDENTIALS)
        for path in stores + [f"{tree}/.git-credentials" for tree in self.work_trees]:
            if os.path.lexists(path):
                self.hide(os.path.abspath(path), secret=True)

    def _worktree_folders(self) -> None:
        """An agent keeps its worktrees among its settings, and the host trusts nothing there."""
        grants = self._grants
        for path in [f"{tree}/{name}" for tree in self.survey.work_trees for name in WORKTREES]:
            parent = os.path.dirname(path)
            if nearest(path, self.hidden) or parent in grants.named:
                continue
            if grants.writable(path) and paths.is_directory(parent):
                if paths.is_directory(path):
                    grants.rights[path] = True
                elif not os.path.lexists(path) and within(grants.workdir, os.path.dirname(parent)):
                    self.made.append(path)

    def hide(self, path: str, secret: bool) -> None:
        found = paths.resolve(path)
        ends = {_in_real_parent(path)}
        # Its other name must not show it either, but a planted link must not hide a whole grant.
        if not (self._grants.planted(found) and paths.is_directory(found.path)):
            ends.add(found.path)
        self.links.update(found.links)
        for end in filter(self._exists, ends):
            if within(end, "/proc") or (within(end, "/dev") and not within(end, "/dev/shm")):
                continue  # The sandbox has its own, and `--audit-log /dev/null` must leave it one.
            inner = [grant for grant in self._grants.rights if within(grant, end)]
            if within(self._grants.workdir, end) and inner:
                raise SandboxError(
                    f"the working directory lies in {end}, which is hidden from the sandbox",
                    "work elsewhere, or narrow filesystem.absent" if secret else "work elsewhere",
                )
            for grant in inner:
                del self._grants.rights[grant]
            if self._grants.covers(end):
                self.hidden.add(end)
                self.secret.update([end] if secret else [])

    def _exists(self, path: str) -> bool:
        """If a closed directory keeps us from knowing, that is hidden in its place."""
        if paths.status(path):
            return True
        above = next(filter(paths.status, ancestors(path)))
        if paths.is_directory(above) and not os.access(above, os.X_OK):
            self._close(above)
        return False

    def _close(self, path: str) -> None:
        """A directory that we cannot search may hide anything, and its owner can open it again."""
        found = paths.status(path)
        can_open = found and (found.st_uid == os.geteuid() or found.st_mode & stat.S_IXOTH)
        if (self._root or can_open and self._grants.writable(path)) and path not in self.hidden:
            self.hidden.add(path)
            self.notices.append(f"{path} cannot be searched, so it is empty inside")

    def _fix(self, path: str) -> None:
        """Like `protect`, but no policy lifts it."""
        found = paths.resolve(path)
        self.fixed.add(found.path)
        for grant, writable in self._grants.rights.items():
            if writable and within(grant, found.path):
                raise SandboxError(
                    f"{grant} cannot be writable: the next run trusts {found.path}",
                    "work elsewhere, or take it out of filesystem.write",
                )
        self.links.update(found.links)
        self._read_only(found.path)

    def _read_only(self, path: str) -> None:
        if self._grants.writable(path) and self._exists(path):
            self._grants.rights[path] = False


def _is_tracked(path: str, work_tree: str) -> bool:
    from sandbox_runner.host.git_index import tracked  # noqa: PLC0415

    return bool(tracked(work_tree, [path]))


def _in_real_parent(path: str) -> str:
    parent, name = os.path.split(path)
    return os.path.join(paths.resolve(parent).path, name)
