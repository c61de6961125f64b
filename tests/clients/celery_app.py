"""A Celery application: celery_app.py worker | send FIRST COUNT. BROKER chooses the transport."""

import os
import sys
from pathlib import Path

from celery import Celery, chain

app = Celery("celery_app", broker=os.environ["BROKER"])
app.conf.accept_content = ["json", "pickle"]
app.conf.broker_transport_options = {"confirm_publish": True}
if os.environ["BROKER"].startswith("sqs"):
    app.conf.broker_transport_options = {
        "queue_name_prefix": os.environ["PREFIX"],
        "region": os.environ["AWS_REGION"],
        "wait_time_seconds": 1,
        "is_secure": False,
    }


@app.task(name="record")
def record(number):
    with Path(os.environ["LEDGER"]).open("a") as ledger:
        ledger.write(f"{number}\n")


@app.task(name="stubborn", bind=True)
def stubborn(self, number):
    if self.request.retries < 1:
        raise self.retry(countdown=1)
    record(number)


@app.task(name="same")
def same(number):
    return number


@app.task(name="only")
def only(numbers):
    assert isinstance(numbers, frozenset)
    record(*numbers)


WAYS = [
    lambda number: record.delay(number),
    lambda number: record.apply_async(kwargs={"number": number}, expires=600, time_limit=30.5),
    lambda number: record.apply_async([number], countdown=2),
    lambda number: stubborn.delay(number),
    lambda number: chain(same.s(number), same.s(), record.s()).delay(),
    lambda number: only.apply_async([frozenset([number])], serializer="pickle"),
    lambda number: record.apply_async([number], compression="gzip"),
]

if sys.argv[1] == "worker":
    os.environ["C_FORCE_ROOT"] = "1"
    app.worker_main(["worker", "--pool=threads", "--concurrency=2", "--without-mingle"])
else:
    first, count = map(int, sys.argv[2:])
    for number in range(first, first + count):
        WAYS[number % len(WAYS)](number)
