"""Serve the sandbox's git from the host. This runs git, so it has a thread of its own: the one that
puts masks back must never wait for it.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from sandbox_gateway.link.events import Event
from sandbox_runner.errors import SandboxError
from sandbox_runner.host import git, store
from sandbox_runner.host.repository.checkout import Checkout
from sandbox_runner.host.repository.config import PrivateConfig
from sandbox_runner.host.repository.in_place import InPlace, patterns
from sandbox_runner.host.repository.objects import Objects
from sandbox_runner.host.repository.tips import Tips

_PAUSE = 0.02  # Between rounds, so that a command cannot keep a core of the host's busy.
_MOST_NAMED = 8
_MOST_EVENTS = 100
_BEHIND = "is guarded, and git's version of it is not one that can be checked out for you"


class Service:
    def __init__(self, plan: InPlace, tips: Mapping[str, Tips], tell: Callable[[Event], None]):
        self._plan, self._folder, self._tell = plan, plan.folder, tell
        self._configs = [
            PrivateConfig(path, plan.guards.configs[path], plan.folder, name)
            for path, name in plan.configs.items()
        ]
        self._checkouts: dict[int, Checkout] = {}
        for number, tree in enumerate(plan.trees):
            common = git.common_directory(tree.directory)
            tops = [path[len(tree.path) + 1 :] for path in tree.guarded]
            objects = Objects(common, tips.get(common), tops, f"{plan.folder.path}.objects")
            self._checkouts[number] = Checkout(tree.path, tree.guarded, plan.guards, objects)
        self._told: set[tuple[str, str]] = set()
        self._wanted, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wanted.set()

    def stop(self) -> None:
        """Once the command is gone. What it changed last still comes out."""
        if not self._stopping:
            self._stopping = True
            for checkout in self._checkouts.values():
                checkout.objects.close()
            self.wake()
            self._thread.join()
            self._sync()

    def report(self) -> Iterator[str]:
        self.stop()
        for config in self._configs:
            for key, url in list(config.added.items())[:_MOST_NAMED]:
                yield f"{config.path} now has {key} = {url}: check it before you use it"
            with suppress(SandboxError):  # The report says in any case that it was replaced.
                if risky := _some(map(ascii, config.risky_on_host())):
                    yield f"{risky} changed in {config.path}: see that it was you who did that"
            if config.held:
                yield (
                    f"these git settings lasted only for the run, as they could act on the host: "
                    f"{_some(map(ascii, config.held))}. {self._keep(config)}"
                )
        for checkout in self._checkouts.values():
            start = len(checkout.tree) + 1
            if changed := [path[start:] for path in checkout.changed()]:
                yield f"git took {_some(changed)} in {checkout.tree} from commits that you had"
            if behind := [path[start:] for path in sorted(checkout.behind)]:
                yield (
                    f"git has another version of {_some(behind)} than {checkout.tree} does: read "
                    "`git diff -R`, and accept with `git restore PATH` (or remove the file, if git "
                    "has none), before your next `git commit -a`"
                )

    def _serve(self) -> None:
        while self._wanted.wait() and not self._stopping:
            self._wanted.clear()
            self._sync()
            with suppress(OSError):
                for name in os.listdir(self._folder.path):
                    if asked := re.fullmatch(r"((\d{1,6})\.\d+)\.ask", name, re.ASCII):
                        self._answer(asked[1], int(asked[2]))
            time.sleep(_PAUSE)

    def _sync(self) -> None:
        for config in self._configs:
            with suppress(OSError, SandboxError):  # Whatever did not come out is named at exit.
                config.sync()
                for key in config.held:
                    reason = f"the setting {key[:200]!a} could act on the host, so it stays inside"
                    self._refuse(config.path, reason, "make that change on the host")

    def _answer(self, name: str, number: int) -> None:
        folder = self._folder
        with suppress(OSError, SandboxError, KeyError):
            checkout, tree = self._checkouts[number], self._plan.trees[number]
            known = set(checkout.behind)
            checkout.follow(folder.read(f"{name}.before"), folder.read(f"{name}.after"))
            folder.put(f"{number}.apart", patterns(tree.path, [*tree.hidden, *checkout.behind]))
            new = sorted(checkout.behind - known)
            said = [f"sandbox: {path} {_BEHIND}\n" for path in new]
            folder.put(f"{name}.said", os.fsencode("".join(said[:_MOST_NAMED])))
            for path in new:
                self._refuse(path, f"it {_BEHIND}", "read it, then `git restore` it on the host")
        folder.remove(f"{name}.ask")

    def _refuse(self, path: str, reason: str, hint: str) -> None:
        if len(self._told) < _MOST_EVENTS and (path, reason) not in self._told:
            self._told.add((path, reason))
            event: Event = {"domain": "filesystem", "decision": "deny", "kind": "guard"}
            self._tell(event | {"path": path, "reason": reason, "hint": hint})

    def _keep(self, config: PrivateConfig) -> str:
        try:
            path = f"{store.directory('settings-v1')}/{os.urandom(6).hex()}.txt"
            with open(path, "xb") as file:
                file.write(os.fsencode(f"# For {config.path!r}\n{config.held_text()}"))
        except (OSError, SandboxError):
            return "To keep one, set it on the host"
        return f"They are kept in {path}: to accept one, set it on the host"


def _some(names: Iterable[str]) -> str:
    every = [name[:200] for name in names]
    more = f" and {len(every) - _MOST_NAMED} more" if len(every) > _MOST_NAMED else ""
    return ", ".join(every[:_MOST_NAMED]) + more
