"""Keeps a Bench in a process of its own, so that a candidate that crashes or hangs takes only that process with it."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

import torch

from ck_bquant.tuning.trials import Bench

STARTUP_CODE = "from ck_bquant.tuning.worker import serve; serve()"
_STARTUP_SECONDS = 300
_PR_SET_PDEATHSIG = 1


class WorkerError(Exception):
    def __init__(self, status: str, note: str) -> None:
        super().__init__(note)
        self.status, self.note = status, note


class Worker:
    """Starting takes seconds, so the process lasts until it fails."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None
        self._connection: Connection
        self._log: IO[bytes]
        self._is_ready = False

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Returns at once."""
        if self._process:
            return
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (stop closes it)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", STARTUP_CODE, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the sweep, which then stops it
            )
        self._connection.send((self._device, torch.get_num_threads()))

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        """Runs a method of the Bench. After a WorkerError the process may be gone, and the next call starts another."""
        self.start()
        if not self._is_ready:
            try:
                self._exchange(None, _STARTUP_SECONDS)
            except WorkerError as error:
                raise RuntimeError(f"the process that times candidates did not start: {error.note}") from None
            self._is_ready = True
        return self._exchange((method, arguments), timeout)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._connection.close()
            self._log.close()
        self._process, self._is_ready = None, False

    def _exchange(self, request: object, timeout: float) -> Any:
        try:
            if request:
                self._connection.send(request)
            if not self._connection.poll(timeout):
                self.stop()
                raise WorkerError("timeout", f"no answer in {timeout:.0f} s")
            status, value, is_healthy = self._connection.recv()
        except (EOFError, ConnectionError):
            status, value, is_healthy = "crashed", self._last_words(), False
        if not is_healthy:
            self.stop()
        if status != "ok":
            raise WorkerError(status, value)
        return value

    def _last_words(self) -> str:
        assert self._process is not None
        code = self._process.wait()
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return ": ".join((f"ended by signal {-code}" if code < 0 else f"exit status {code}", *lines[-1:]))


def serve() -> None:
    # A hung kernel must not outlive a sweep that is killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    torch.set_grad_enabled(False)
    connection = Connection(int(sys.argv[1]))
    device, threads = connection.recv()
    bench = Bench(device, threads)
    connection.send(("ok", None, True))
    while True:
        method, arguments = connection.recv()
        try:
            reply = "ok", getattr(bench, method)(*arguments), True
        except Exception as error:
            status = "skipped" if isinstance(error, torch.OutOfMemoryError | MemoryError) else "crashed"
            reply = status, f"{type(error).__name__}: {error}".splitlines()[0], _is_healthy(device)
        connection.send(reply)


def _is_healthy(device: torch.device) -> bool:
    """A GPU that has faulted fails every later call of its process."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True
