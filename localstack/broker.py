"""A RabbitMQ node or cluster, with the management, TLS and MQTT listeners that tests use."""

import base64
import json
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import install
from service import HTTP, START_SECONDS, Service

# Offsets from a node's first port.
MANAGEMENT, DISTRIBUTION, EPMD, AMQPS, HTTPS, MQTT = 1, 2, 3, 5, 6, 7
MAX_NODES = 3


class Broker:
    def __init__(self, folder: Path, port: int, version: str, nodes: int) -> None:
        self.folder, self.port, self.version, self.nodes = folder, port, version, nodes
        self.epmd = Service("epmd", folder / "epmd", port + EPMD)
        self.certificates = folder / "certificates"

    def node(self, index: int) -> Service:
        port = self.port + 10 * index
        ready = f"http://127.0.0.1:{port + MANAGEMENT}/"
        return Service("RabbitMQ", self.folder / f"rabbitmq-{index}", port, ready)

    def services(self) -> list[Service]:
        """Everything that may be running, whatever size it was started with."""
        return [*map(self.node, range(MAX_NODES)), self.epmd]

    def variables(self) -> dict[str, str]:
        return {
            "RABBITMQ_URL": f"amqp://guest:guest@127.0.0.1:{self.port}/%2f",
            "RABBITMQ_MANAGEMENT_URL": f"http://127.0.0.1:{self.port + MANAGEMENT}",
            "RABBITMQ_VERSION": self.version,
            "RABBITMQ_NODES": str(self.nodes),
            "RABBITMQ_CERTIFICATES": str(self.certificates),
        }

    def up(self) -> None:
        record, wanted = self.folder / "shape", f"RabbitMQ {self.version} on {self.nodes} node(s)"
        if record.exists() and record.read_text() != wanted:
            sys.exit(
                f"error: this stack is {record.read_text()}, not {wanted}. "
                "Run `localstack/stack.py down` first, or set HOPGATE_STACK_PORT for a second one."
            )
        prefix = install.rabbitmq(self.version)
        fresh = not record.exists()
        if fresh:
            self.make_certificates(prefix / "bin/openssl")
            record.write_text(wanted)
        if not self.epmd.pid():
            address = ["-address", "127.0.0.1", "-port", str(self.epmd.port)]
            self.epmd.start([prefix / "bin/epmd", *address], {"PATH": os.defpath})
        self.epmd.wait()
        nodes = [self.node(index) for index in range(self.nodes)]
        for node in nodes:
            if not node.pid():
                self.configure(node)
                node.start([prefix / "lib/rabbitmq/sbin/rabbitmq-server"], self.environment(node))
            # New nodes join one by one. Restarted ones wait for each other, so they start together.
            if fresh:
                node.wait()
        for node in nodes:
            node.wait()
        # A node listens a moment before the others count it as running.
        deadline = time.monotonic() + START_SECONDS
        while self.nodes > 1 and not self.is_whole():
            if time.monotonic() > deadline:
                sys.exit("error: the RabbitMQ nodes run, but do not all see each other.")
            time.sleep(0.2)

    def is_whole(self) -> bool:
        """Whether the first node says that every virtual host runs on every node."""
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port + MANAGEMENT}/api/vhosts?columns=cluster_state",
            headers={"Authorization": "Basic " + base64.b64encode(b"guest:guest").decode()},
        )
        try:
            with HTTP.open(request, timeout=10) as reply:
                states = [list(vhost["cluster_state"].values()) for vhost in json.load(reply)]
        except OSError:
            return False
        return all(state == ["running"] * self.nodes for state in states)

    def control(self, arguments: list[str]) -> int:
        tool = install.rabbitmq(self.version) / "lib/rabbitmq/sbin/rabbitmqctl"
        return subprocess.run(
            [tool, *arguments], env=self.environment(self.node(0)), check=False
        ).returncode

    def environment(self, node: Service) -> dict[str, str]:
        # Busy-waiting schedulers would starve everything else on a small machine.
        no_spinning = "+sbwt none +sbwtdcpu none +sbwtdio none"
        loopback = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        return {
            "PATH": f"{install.rabbitmq(self.version)}/bin{os.pathsep}{os.defpath}",
            # The nodes share the Erlang cookie that is kept here.
            "HOME": str(self.folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self.epmd.port),
            "RABBITMQ_NODENAME": f"hopgate{node.port}@localhost",
            "RABBITMQ_CONFIG_FILE": str(node.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(node.folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(node.folder / "data"),
            "RABBITMQ_LOG_BASE": str(node.folder / "log"),
            "RABBITMQ_PID_FILE": str(node.folder / "pid"),
            "RABBITMQ_DIST_PORT": str(node.port + DISTRIBUTION),
            "RABBITMQ_CTL_ERL_ARGS": loopback,
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{no_spinning} {loopback}",
        }

    def configure(self, node: Service) -> None:
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{node.port}",
            "listeners.ssl.1": f"127.0.0.1:{node.port + AMQPS}",
            "mqtt.listeners.tcp.1": f"127.0.0.1:{node.port + MQTT}",
            "management.tcp.ip": "127.0.0.1",
            "management.tcp.port": node.port + MANAGEMENT,
            "management.ssl.ip": "127.0.0.1",
            "management.ssl.port": node.port + HTTPS,
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": "false",
            "ssl_cert_login_from": "common_name",
            "auth_mechanisms.1": "PLAIN",
            "auth_mechanisms.2": "EXTERNAL",
        }
        if interval := os.environ.get("RABBITMQ_STATISTICS_SECONDS"):
            settings["collect_statistics_interval"] = int(interval) * 1000
        for section in ("ssl_options", "management.ssl"):
            for key, name in (
                ("cacertfile", "ca.pem"),
                ("certfile", "server.pem"),
                ("keyfile", "server.key"),
            ):
                settings[f"{section}.{key}"] = self.certificates / name
        if self.nodes > 1:
            settings["cluster_formation.peer_discovery_backend"] = "classic_config"
            for index in range(self.nodes):
                key = f"cluster_formation.classic_config.nodes.{index + 1}"
                settings[key] = f"hopgate{self.node(index).port}@localhost"
        node.folder.mkdir(parents=True, exist_ok=True)
        lines = (f"{key} = {value}\n" for key, value in settings.items())
        (node.folder / "rabbitmq.conf").write_text("".join(lines))
        plugins = "[rabbitmq_management, rabbitmq_mqtt, rabbitmq_auth_mechanism_ssl].\n"
        (node.folder / "enabled_plugins").write_text(plugins)

    def make_certificates(self, openssl: Path) -> None:
        """A throwaway authority, a certificate for the server, and one for the user guest."""

        def run(command: str) -> None:
            subprocess.run(
                [openssl, *command.split()], cwd=self.certificates, check=True, capture_output=True
            )

        self.certificates.mkdir(parents=True, exist_ok=True)
        new_key = "-newkey rsa:2048 -nodes"
        run(f"req -x509 {new_key} -days 3650 -subj /CN=hopgate-test -keyout ca.key -out ca.pem")
        (self.certificates / "names").write_text("subjectAltName = DNS:localhost, IP:127.0.0.1\n")
        for name, subject in (("server", "localhost"), ("client", "guest")):
            run(f"req {new_key} -subj /CN={subject} -keyout {name}.key -out {name}.csr")
            signer = "-CA ca.pem -CAkey ca.key -CAcreateserial -days 3650 -extfile names"
            run(f"x509 -req -in {name}.csr {signer} -out {name}.pem")
