"""A small shop moves from RabbitMQ to SQS while orders keep coming. Run it with `make demo`."""

import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import boto3
import pika

VHOST = f"demo-{os.getpid()}"
URL = os.environ["RABBITMQ_URL"].removesuffix("%2f") + VHOST
PREFIX = f"{VHOST}-"
BINDINGS = {"billing": "order.*.paid", "shipping": "order.eu.*", "search.index": "#"}
KEYS = ["order.eu.paid", "order.us.paid", "order.eu.placed", "order.us.refunded"]
# Which of those keys each queue is bound to.
WANTED = {"billing": KEYS[:2], "shipping": KEYS[::2], "search.index": KEYS, "analytics": KEYS[3:]}
HERE = Path(__file__).resolve().parent

published: list[str] = []
# By queue and side, the numbers of the orders that were handled.
handled: defaultdict[tuple[str, str], list[int]] = defaultdict(list)

Worker = Callable[[threading.Event], None]


@contextmanager
def running(work: Worker) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=work, args=[stop], daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def producer(stop: threading.Event) -> None:
    with pika.Connection(pika.URLParameters(URL)) as connection:
        channel = connection.channel()
        confirms = threading.Semaphore(0)
        channel.confirm_delivery(lambda _: confirms.release())
        for number, key in enumerate(itertools.cycle(KEYS)):
            if stop.wait(0.04):
                return
            channel.basic_publish("orders", key, str(number))
            if not confirms.acquire(timeout=30):
                raise TimeoutError(f"RabbitMQ did not confirm order {number}")
            published.append(key)


def old_consumer(queue: str) -> Worker:
    def work(stop: threading.Event) -> None:
        with pika.Connection(pika.URLParameters(URL)) as connection:
            channel = connection.channel()
            inbox: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
            channel.basic_consume(
                queue, lambda _channel, method, _, body: inbox.put((method.delivery_tag, body))
            )
            while not stop.is_set():
                with suppress(Empty):
                    tag, body = inbox.get(timeout=0.2)
                    handled[queue, "RabbitMQ"].append(int(body))
                    channel.basic_ack(tag)

    return work


def sqs_consumer(queue: str, side: str, *, is_broken: bool = False) -> Worker:
    sqs = boto3.client("sqs")
    name = PREFIX + queue.replace(".", "-") + ("-mirror" if side == "mirror" else "")

    def work(stop: threading.Event) -> None:
        url = sqs.get_queue_url(QueueName=name)["QueueUrl"]
        while not stop.is_set():
            reply = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=1)
            for message in [] if is_broken else reply.get("Messages", []):
                handled[queue, side].append(int(message["Body"]))
                sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])

    return work


@contextmanager
def shop() -> Iterator[None]:
    """The broker as the shop has it before the move. Everything is removed afterwards."""

    def control(*arguments: str) -> None:
        subprocess.run([HERE / "stack.py", "ctl", "--quiet", *arguments], check=True)

    control("add_vhost", VHOST)
    try:
        control("set_permissions", "--vhost", VHOST, "guest", ".*", ".*", ".*")
        with pika.Connection(pika.URLParameters(URL)) as connection:
            channel = connection.channel()
            channel.exchange_declare("orders", "topic", durable=True)
            for queue, key in BINDINGS.items():
                channel.queue_declare(queue, durable=True)
                channel.queue_bind(queue, "orders", key)
        yield
    finally:
        control("delete_vhost", VHOST)
        sqs, sns = boto3.client("sqs"), boto3.client("sns")
        for url in sqs.list_queues(QueueNamePrefix=PREFIX).get("QueueUrls", []):
            sqs.delete_queue(QueueUrl=url)
        for topic in sns.list_topics()["Topics"]:
            if f":{PREFIX}" in topic["TopicArn"]:
                sns.delete_topic(TopicArn=topic["TopicArn"])


def say(text: str) -> None:
    print(f"\n== {text}", flush=True)


def hopgate(line: str, *, exit_code: int = 0) -> None:
    print("$ hopgate", line, flush=True)
    if subprocess.run([BINARY, *line.split()], check=False).returncode != exit_code:
        sys.exit(f"error: that should have exited {exit_code}")


@contextmanager
def gateway() -> Iterator[None]:
    command = [BINARY, "run", "--listen", "127.0.0.1:0"]
    with Path("gateway.log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            time.sleep(1)
            print("$ hopgate run &\n" + Path("gateway.log").read_text().splitlines()[0], flush=True)
            yield
        finally:
            process.terminate()


def differences(queue: str) -> tuple[int, int]:
    """The orders that the queue's consumers missed, and those that they got too often."""
    due = Counter(number for number, key in enumerate(published) if key in WANTED[queue])
    got = Counter(handled[queue, "RabbitMQ"] + handled[queue, "SQS"])
    return (due - got).total(), (got - due).total()


def migrate(stack: ExitStack) -> None:
    say("Set up both sides from the mapping, and start the gateway")
    hopgate("apply --yes")
    stack.enter_context(gateway())
    for queue, side in [("billing", "SQS"), ("analytics", "SQS"), ("search.index", "mirror")]:
        stack.enter_context(running(sqs_consumer(queue, side)))
    stack.enter_context(running(sqs_consumer("shipping", "SQS", is_broken=True)))
    for queue in ("shipping", "search.index"):
        stack.enter_context(running(old_consumer(queue)))
    with running(producer):
        with running(old_consumer("billing")):
            say("Promote two queues under traffic. The new consumer of shipping is broken")
            hopgate("promote --team checkout --steps 25,50 --soak 5s --yes", exit_code=3)
        say("The old consumer of billing has stopped, so billing can leave RabbitMQ")
        hopgate("cutover billing sqs --yes")
        hopgate("status")
        hopgate("history")
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline and any(differences(queue)[0] for queue in WANTED):
        time.sleep(0.5)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder, shop(), ExitStack() as stack:
        mapping = (HERE.parent / "mappings/shop.yaml").read_text()
        os.chdir(folder)
        os.environ["RABBITMQ_URL"] = URL
        Path("hopgate.yaml").write_text(mapping.replace("prefix: shop-", f"prefix: {PREFIX}"))
        migrate(stack)
    say(f"{len(published)} orders were published")
    row = "{:<14}{:>10}{:>7}{:>15}{:>6}{:>10}".format
    print(row("queue", "RabbitMQ", "SQS", "mirror copies", "lost", "repeated"))
    for queue in WANTED:
        sides = (len(handled[queue, side]) for side in ("RabbitMQ", "SQS", "mirror"))
        print(row(queue, *sides, *differences(queue)))
    return int(any(any(differences(queue)) for queue in WANTED))


if __name__ == "__main__":
    BINARY = str(Path(shutil.which(sys.argv[1]) or sys.argv[1]).resolve())
    sys.exit(main())
