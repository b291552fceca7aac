"""What the host would later run or trust: read-only in a grant, unless `write` names it."""

import os

from sandbox_policy.paths import within

# Wherever they are found: CI, editors, AI tools, hooks and shells.
NAMES = frozenset(
    """
    .github .gitlab-ci.yml .circleci .buildkite .forgejo .gitea
    .vscode .idea .zed .devcontainer .devcontainer.json .exrc .nvim.lua .dir-locals.el
    .claude .claude.json .mcp.json .codex .cursor .gemini .aider.conf.yml .opencode opencode.json
    .gitconfig .gitmodules .githooks .husky .pre-commit-config.yaml lefthook.yml .lefthook.yml
    .envrc .bashrc .bash_profile .bash_login .bash_logout .profile .zshrc .zshenv .zprofile .zlogin
    """.split()
)
IN_HOME = """
    .ssh .config/git .config/fish .config/systemd .config/autostart .config/environment.d
    .config/direnv .config/nvim .vimrc .local/bin
""".split()
IN_GIT = ("config", "config.worktree", "hooks", "commondir", "gitdir")
# In a work tree: folders inside a protected one that hold checkouts, and no settings.
WORKTREES = (".claude/worktrees",)

# Packages ship editor settings by the hundred, and nobody opens an editor there.
DEPENDENCIES = frozenset(
    "node_modules .venv venv site-packages __pycache__ .tox .mypy_cache .cache target".split()
)


def is_protected(path: str, project: str) -> bool:
    """Whether `path` is, or lies in, something protected. The `project`'s own place is no part."""
    parts = path.removeprefix(project.rstrip("/") + "/").split("/") if path != project else []
    if ".git" in parts:
        inner = parts[parts.index(".git") + 1 :]
        if inner and inner[0] not in ("refs", "logs", "objects"):
            return inner[-1] in IN_GIT or "hooks" in inner
        return False
    if next((part for part in parts if part in NAMES or part in DEPENDENCIES), "") in NAMES:
        return True
    places = (os.path.expanduser(f"~/{name}") for name in IN_HOME)
    return any(within(path, place) and not within(project, place) for place in places)
