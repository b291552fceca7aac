"""The files of a project that `init` hides. A name that a sandbox planted can only hide more."""

import os
import re

from sandbox_policy.protected import DEPENDENCIES
from sandbox_runner.host import paths
from sandbox_tools.authoring.discover import Host, head

# Hidden wherever a later run finds them. A pattern cannot say "but not the examples".
_USUAL = """
    .env .env.local .env.*.local .env.development .env.production .env.staging
    id_rsa id_ecdsa id_ed25519 *.tfstate *.tfstate.*
""".split()
# Hidden if `init` finds them: a name, and what the file must hold. Most `.pem` files are public.
_FOUND = (
    (r"\.env\.(?!(.*[._-])?(example|sample|template|tmpl|dist|defaults?|schema|sandbox)\b).+", ""),
    (r".+\.(p12|pfx)|\.netrc", ""),
    (r".+\.(pem|key|p8|ppk)|id_\w+", r"PRIVATE KEY|PuTTY-User-Key"),
    (
        r"\.npmrc|\.yarnrc\.yml|\.pypirc",
        r"(?i)(auth(token|ident)?|password) *[=:] *+(?![\"']?\$)\S",
    ),
)
_MOST = 200


def entries(host: Host) -> list[str]:
    """For `filesystem.absent`."""
    usual = [f"**/{name}" for name in _USUAL]
    patterns = [paths.Pattern(entry) for entry in usual]
    found = []
    for prefix, _, inner in paths.walk(str(host.project), lambda _: None):
        inner[:] = [e for e in inner if e.name not in DEPENDENCIES and e.name != ".git"]
        found += [
            os.path.relpath(prefix + entry.name, host.project)
            for entry in inner
            if not entry.is_dir(follow_symlinks=False)
            and _is_secret(prefix, entry.name)
            and not any(pattern.covers(f"/{entry.name}") for pattern in patterns)
        ]
    if len(found) > _MOST:
        host.notes.append(f"only {_MOST} of {len(found)} secret files are hidden: add a pattern")
    # With `./`, a name that starts with `~` or `$` is only a name.
    return usual + [f"./{_spelled(path)}" for path in sorted(found)[:_MOST]]


def _is_secret(folder: str, name: str) -> bool:
    return any(
        re.fullmatch(names, name, re.IGNORECASE)
        and (not content or re.search(content, head(folder + name)))
        for names, content in _FOUND
    )


def _spelled(path: str) -> str:
    return "".join(c if c.isprintable() and c != "*" else "?" for c in path)
