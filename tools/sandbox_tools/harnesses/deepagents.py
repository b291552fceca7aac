"""A backend for deepagents: `create_deep_agent(backend=GatewayBackend(sandbox))`."""

import errno
import os

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from sandbox_runner import Sandbox

_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EACCES: "permission_denied",
    errno.EPERM: "permission_denied",
    errno.EROFS: "permission_denied",
    errno.EISDIR: "is_directory",
    errno.EINVAL: "invalid_path",
    errno.ENOTDIR: "invalid_path",
}


class GatewayBackend(BaseSandbox):
    """Works in an open `Sandbox`. deepagents' file tools need `python3` there."""

    def __init__(self, sandbox: Sandbox, *, timeout: int = 1800, shell: str = "bash") -> None:
        self._sandbox, self._timeout, self._shell = sandbox, timeout, shell

    @property
    def id(self) -> str:
        return self._sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A `timeout` of 0 is none."""
        seconds = self._timeout if timeout is None else timeout
        argv = [self._shell, "-c", f"exec 2>&1; {command}"]
        done = self._sandbox.run(argv, timeout=seconds or None)
        output = (done.stdout + done.stderr).decode(errors="replace")
        if done.timed_out:
            output += f"\nThe command timed out after {seconds} seconds."
        return ExecuteResponse(output, done.returncode, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, data) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, data: bytes) -> FileUploadResponse:
        try:
            self._sandbox.write_file(_absolute(path), data)
        except OSError as error:
            return FileUploadResponse(path, _named(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(path, self._sandbox.read_file(_absolute(path)))
        except OSError as error:
            return FileDownloadResponse(path, error=_named(error))


def _absolute(path: str) -> str:
    if not os.path.isabs(path) or "\0" in path:
        raise OSError(errno.EINVAL, "not an absolute path")
    return path


def _named(error: OSError) -> str:
    return _ERRORS.get(error.errno or 0, str(error))
