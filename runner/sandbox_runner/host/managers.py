"""Version managers. Their shims are on PATH, and look in the home for the programs themselves."""

import os

from sandbox_runner.host import tools

# The variable that moves a manager's folder, that folder's usual place, and its other files.
_MANAGERS = {
    "rustup": ("RUSTUP_HOME", "~/.rustup"),
    "pyenv": ("PYENV_ROOT", "~/.pyenv"),
    "rbenv": ("RBENV_ROOT", "~/.rbenv"),
    "volta": ("VOLTA_HOME", "~/.volta"),
    "asdf": ("ASDF_DATA_DIR", "~/.asdf", "~/.tool-versions"),
    "mise": ("MISE_DATA_DIR", "~/.local/share/mise", "~/.config/mise", "~/.tool-versions"),
}


def needs(directory: str) -> tuple[list[str], list[str]]:
    """The paths and the variables that the shims in `directory` need. Nothing if it has none."""
    for name, (variable, *usual) in _MANAGERS.items():
        default, *others = map(os.path.expanduser, usual)
        home = os.path.normpath(os.environ.get(variable) or default)
        if os.path.isabs(home) and os.path.isdir(home):
            beside = name in ("rustup", "volta") and tools.find(name, [directory])
            if beside or directory == f"{home}/shims":
                program = tools.find(name, [directory, *os.get_exec_path()]) or home
                wanted = [directory, home, program, *filter(os.path.exists, others)]
                return wanted, [variable] if home != default else []
    return [], []
