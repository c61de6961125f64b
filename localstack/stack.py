#!/usr/bin/env python3
"""RabbitMQ and LocalStack on loopback, with no Docker and no root.

localstack/stack.py up        install on first use, start what is not running, and wait
localstack/stack.py env       print the variables that point hopgate at the stack
localstack/stack.py run CMD   run CMD with those variables; stop afterwards what this started
localstack/stack.py ctl ARGS  run rabbitmqctl on the first node
localstack/stack.py crash N   kill broker node N, from 0, and keep its data
localstack/stack.py down      stop everything, and forget its data
"""

import argparse
import contextlib
import fcntl
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import install
from broker import Broker
from service import Service


class Stack:
    """The servers that share one block of ports."""

    def __init__(self, port: int, version: str, nodes: int) -> None:
        self.port = port
        self.folder = install.HOME / f"stack-{port}"
        self.broker = Broker(self.folder, port, version, nodes)
        health = f"http://127.0.0.1:{port + 4}/_localstack/health"
        self.localstack = Service("LocalStack", self.folder / "localstack", port + 4, health)
        self.services = [self.localstack, *self.broker.services()]

    def variables(self) -> dict[str, str]:
        return self.broker.variables() | {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.localstack.port}",
            "AWS_REGION": "eu-west-1",
            "AWS_DEFAULT_REGION": "eu-west-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HOPGATE_STACK_PORT": str(self.port),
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
            if not self.localstack.pid():
                self.start_localstack(install.localstack())
            self.broker.up()
            self.localstack.wait()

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
                "SQS_ENDPOINT_STRATEGY": "off",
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
                service.stop(gently=False)
            shutil.rmtree(self.folder, ignore_errors=True)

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
        help="the first of ten ports for each node (default: $HOPGATE_STACK_PORT, or 21670)",
    )
    parser.add_argument(
        "--nodes",
        type=int,
        choices=[1, 3],
        default=os.environ.get("RABBITMQ_NODES", "1"),
        help="the size of the broker's cluster (default: $RABBITMQ_NODES, or 1)",
    )
    parser.add_argument("action", choices=["up", "env", "run", "ctl", "crash", "down"])
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    stack = Stack(args.port, args.rabbitmq, args.nodes)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if args.action in ("run", "ctl", "crash") and not args.command:
        parser.error(f"{args.action} needs an argument")
    if args.action == "run":
        return stack.run(args.command)
    if args.action == "ctl":
        return stack.broker.control(args.command)
    if args.action == "crash":
        stack.broker.node(int(args.command[0])).stop(gently=False)
    elif args.action == "up":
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
