#!/usr/bin/env python3
"""RabbitMQ and LocalStack on loopback, with no Docker and no root.

    localstack/stack.py up        install on first use, start, and wait until both answer
    localstack/stack.py env       print the variables that point hopgate at the stack
    localstack/stack.py run CMD   run CMD with those variables; stop afterwards what this started
    localstack/stack.py down      stop both, and forget their data
"""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import install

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
        except (FileNotFoundError, ValueError):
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

    def stop(self) -> None:
        for sig in (signal.SIGTERM, signal.SIGKILL):
            pid = self.pid()
            if pid is None:
                break
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, sig)
            deadline = time.monotonic() + STOP_SECONDS
            while (self.pid() or listening(self.port)) and time.monotonic() < deadline:
                time.sleep(0.1)
        shutil.rmtree(self.folder, ignore_errors=True)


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
    except (urllib.error.URLError, OSError):
        return False
    return True


class Stack:
    """The servers that share one block of ports."""

    def __init__(self, port: int, version: str) -> None:
        self.version = version
        self.folder = install.HOME / f"stack-{port}"
        self.management, self.distribution = port + 1, port + 2
        self.epmd = Service("epmd", self.folder / "epmd", port + 3)
        self.rabbitmq = Service(
            "RabbitMQ", self.folder / "rabbitmq", port, f"http://127.0.0.1:{self.management}/"
        )
        self.localstack = Service(
            "LocalStack",
            self.folder / "localstack",
            port + 4,
            f"http://127.0.0.1:{port + 4}/_localstack/health",
        )
        self.services = [self.localstack, self.rabbitmq, self.epmd]

    def variables(self) -> dict[str, str]:
        return {
            "RABBITMQ_URL": f"amqp://guest:guest@127.0.0.1:{self.rabbitmq.port}/%2f",
            "RABBITMQ_MANAGEMENT_URL": f"http://127.0.0.1:{self.management}",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.localstack.port}",
            "AWS_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HOPGATE_STACK_PYTHON": str(install.LOCALSTACK / "bin/python"),
        }

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes a second start or stop wait for the first."""
        install.HOME.mkdir(parents=True, exist_ok=True)
        with (install.HOME / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def running(self) -> bool:
        return any(service.pid() for service in self.services)

    def up(self) -> None:
        with self.locked():
            broker, python = install.rabbitmq(self.version), install.localstack()
            path = f"{broker}/bin{os.pathsep}{os.defpath}"
            if not self.epmd.pid():
                address = ["-address", "127.0.0.1", "-port", str(self.epmd.port)]
                self.epmd.start([broker / "bin/epmd", *address], {"PATH": path})
            self.epmd.wait()
            if self.rabbitmq.pid():
                self.check_version()
            else:
                self.start_rabbitmq(broker, path)
            if not self.localstack.pid():
                self.start_localstack(python)
            for service in self.services:
                service.wait()

    def check_version(self) -> None:
        running = (self.rabbitmq.folder / "version").read_text()
        if running != self.version:
            sys.exit(
                f"error: RabbitMQ {running} is running, not {self.version}. "
                "Run `localstack/stack.py down` first, or set HOPGATE_STACK_PORT for a second stack."
            )

    def start_rabbitmq(self, prefix: Path, path: str) -> None:
        home = self.rabbitmq.folder
        home.mkdir(parents=True, exist_ok=True)
        (home / "version").write_text(self.version)
        (home / "enabled_plugins").write_text("[rabbitmq_management].\n")
        (home / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.rabbitmq.port}\n"
            "management.tcp.ip = 127.0.0.1\n"
            f"management.tcp.port = {self.management}\n"
            "collect_statistics_interval = 1000\n"
        )
        self.rabbitmq.start(
            [prefix / "lib/rabbitmq/sbin/rabbitmq-server"],
            {
                "PATH": path,
                "HOME": str(home),
                "LANG": "C.UTF-8",
                "ERL_EPMD_ADDRESS": "127.0.0.1",
                "ERL_EPMD_PORT": str(self.epmd.port),
                "RABBITMQ_NODENAME": f"hopgate{self.rabbitmq.port}@localhost",
                "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
                "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "enabled_plugins"),
                "RABBITMQ_MNESIA_BASE": str(home / "data"),
                "RABBITMQ_LOG_BASE": str(home / "log"),
                "RABBITMQ_PID_FILE": str(home / "pid"),
                "RABBITMQ_DIST_PORT": str(self.distribution),
                # Busy-waiting schedulers would starve everything else on a small machine.
                "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+sbwt none +sbwtdcpu none +sbwtdio none "
                "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            },
        )

    def start_localstack(self, python: Path) -> None:
        address = f"127.0.0.1:{self.localstack.port}"
        self.localstack.start(
            [python, "-m", "localstack.runtime.main"],
            {
                "PATH": f"{python.parent}{os.pathsep}{os.defpath}",
                "HOME": str(self.localstack.folder),
                "FILESYSTEM_ROOT": str(self.localstack.folder),
                "GATEWAY_LISTEN": address,
                "LOCALSTACK_HOST": address,
                # The default server ignores the address and binds every interface.
                "GATEWAY_SERVER": "hypercorn",
                "SERVICES": "sns,sqs,s3,sts,cloudformation",
                "EAGER_SERVICE_LOADING": "1",
                "SQS_ENDPOINT_STRATEGY": "path",
                "SQS_DISABLE_CLOUDWATCH_METRICS": "1",
                # The rest keeps it from looking for Docker, DNS or anything off this machine.
                "DISABLE_EVENTS": "1",
                "SKIP_SSL_CERT_DOWNLOAD": "1",
                "SKIP_INFRA_DOWNLOADS": "1",
                "DNS_ADDRESS": "0",
                "RES_OPTIONS": "attempts:0",
                "API_ENDPOINT": "off://none",
                "OVERRIDE_IN_DOCKER": "0",
                "DOCKER_BRIDGE_IP": "127.0.0.1",
                "DOCKER_CMD": "false",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
            },
        )

    def down(self) -> None:
        with self.locked():
            for service in self.services:
                service.stop()

    def run(self, command: list[str]) -> int:
        was_running = self.running()
        # A profile, a token or a per-service endpoint could lead the command to a real account.
        env = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        try:
            self.up()
            return subprocess.run(command, env=env | self.variables(), check=False).returncode
        finally:
            if not was_running:
                self.down()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--rabbitmq",
        metavar="VERSION",
        default=os.environ.get("RABBITMQ_VERSION", "4.2.5"),
        help="such as 3.13.7 (default: $RABBITMQ_VERSION, or 4.2.5)",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=os.environ.get("HOPGATE_STACK_PORT", "21670"),
        help="the first of five ports (default: $HOPGATE_STACK_PORT, or 21670)",
    )
    parser.add_argument("action", choices=["up", "env", "run", "down"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    stack = Stack(args.port, args.rabbitmq)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.action == "run":
        if not args.command:
            parser.error("run needs a command")
        return stack.run(args.command)
    if args.action == "up":
        stack.up()
        print('The stack is up. Point a shell at it: eval "$(localstack/stack.py env)"')
    elif args.action == "down":
        stack.down()
    else:
        for name, value in stack.variables().items():
            print(f"export {name}={shlex.quote(value)}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
