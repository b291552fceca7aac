"""What the `workspaces` commands do first."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from sandbox_runner.errors import SandboxError
from sandbox_runner.run.named import bring_back
from sandbox_runner.workspace import kept
from sandbox_runner.workspace.record import Workspace
from sandbox_tools.authoring.output import tell


@contextmanager
def opened(name: str, keep_ignored: bool) -> Iterator[Workspace]:
    with closing(kept.take(name)) as workspace:
        workspace.load()
        catch_up(workspace)
        workspace.keep_ignored = keep_ignored
        yield workspace


def catch_up(workspace: Workspace) -> bool:
    """Bring back the commits of a run that was killed. Return False if some could not come."""
    try:
        workspace.load()
    except SandboxError:
        return True  # No more can be done than to drop it.
    sentences, whole = bring_back(workspace) if workspace.is_checkout else ([], True)
    for sentence in sentences:
        tell(sentence)
    return whole
