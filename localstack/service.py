"""A server process that can be found again, and stopped, by a later command."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

START_SECONDS = 180
STOP_SECONDS = 20
# Loopback requests must not go to a proxy named in the environment.
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Service:
    """One server process, known by the record that it leaves in its own folder."""

    name: str
    folder: Path
    port: int
    ready_url: str | None = None

    def pid(self) -> int | None:
        """The live process, if it is still the one that was started."""
        try:
            pid, started = (self.folder / "process").read_text().split(" ", 1)
        except FileNotFoundError, ValueError:
            return None
        return int(pid) if start_time(int(pid)) == started else None

    def start(self, command: list[str | Path], env: dict[str, str]) -> None:
        if listening(self.port):
            sys.exit(
                f"error: port {self.port}, for {self.name}, is in use. "
                "Stop what uses it, or move the stack with HOPGATE_STACK_PORT."
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "output.log").open("ab") as log:
            process = subprocess.Popen(
                command,
                env=env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        (self.folder / "process").write_text(f"{process.pid} {start_time(process.pid)}")

    def wait(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not (listening(self.port) and answers(self.ready_url)):
            if self.pid() is None or time.monotonic() > deadline:
                log = (self.folder / "output.log").read_text(errors="replace")
                sys.exit(f"error: {self.name} did not start. Its last output:\n{log[-3000:]}")
            time.sleep(0.2)

    def stop(self, *, gently: bool = True) -> None:
        for sig in (signal.SIGTERM, signal.SIGKILL) if gently else (signal.SIGKILL,):
            pid = self.pid()
            if pid is None:
                break
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, sig)
            deadline = time.monotonic() + STOP_SECONDS
            while (self.pid() or listening(self.port)) and time.monotonic() < deadline:
                time.sleep(0.1)


def start_time(pid: int) -> str | None:
    """Tells a process from a later one with the same id. None once it has ended."""
    fields = subprocess.run(
        ["ps", "-o", "stat=,lstart=", "-p", str(pid)],
        capture_output=True,
        text=True,
        check=False,
        env={**os.environ, "LC_ALL": "C", "TZ": "UTC"},
    ).stdout.split()
    return " ".join(fields[1:]) if fields and not fields[0].startswith("Z") else None


def listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(("127.0.0.1", port)) == 0


def answers(url: str | None) -> bool:
    try:
        if url:
            HTTP.open(url, timeout=2).close()
    except OSError:
        return False
    return True
