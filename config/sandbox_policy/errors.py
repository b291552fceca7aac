"""The errors that a person can fix by editing a policy or a URL."""


class PolicyError(ValueError):
    """What is wrong and how to fix it, with the file and line once they are known."""

    def __init__(
        self, cause: str, fix: str, file: str | None = None, line: int | None = None, text: str = ""
    ) -> None:
        super().__init__(cause, fix, file, line, text)
        self.cause, self.fix, self.file, self.line, self.text = cause, fix, file, line, text

    def __str__(self) -> str:
        place = "".join(f"{part}:" for part in (self.file, self.line) if part)
        lines = [f"{place} {self.cause}".lstrip()]
        if self.text:
            lines.append(f"  {self.line} | {self.text}")
        lines.append(f"  fix: {self.fix}")
        return "\n".join(map(printable, lines))


class UrlError(ValueError):
    """A host, path or URL that has no canonical form."""


def printable(text: str) -> str:
    """`text` with every control character escaped, so that a terminal shows it as text."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
