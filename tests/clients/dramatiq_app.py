"""A Dramatiq application: dramatiq_app.py worker | send FIRST COUNT. BROKER chooses the broker."""

import os
import signal
import sys
from pathlib import Path

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq_sqs import SQSBroker

if os.environ["BROKER"].startswith("sqs"):
    broker = SQSBroker(namespace=os.environ["PREFIX"], visibility_timeout=None)
else:
    broker = RabbitmqBroker(url=os.environ["BROKER"], confirm_delivery=True)
dramatiq.set_broker(broker)


@dramatiq.actor
def record(number):
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(f"{number}\n")


if sys.argv[1] == "worker":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    worker = dramatiq.Worker(broker, worker_threads=2)
    worker.start()
    signal.sigwait([signal.SIGTERM])
    worker.stop()
else:
    first, count = map(int, sys.argv[2:])
    for number in range(first, first + count):
        record.send_with_options(kwargs={"number": number}, delay=1000 if number % 4 == 3 else None)
