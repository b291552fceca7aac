"""How to get an optional part. It comes from the checkout: a registry's package is not ours."""

import sys


def how_to_install(extra: str) -> str:
    command = f"{sys.executable} -m pip install '.[{extra}]'"
    return f"add the [{extra}] extra: in the checkout, run `{command}`"
