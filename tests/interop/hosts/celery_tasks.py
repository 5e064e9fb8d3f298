"""A Celery app whose broker and results are files. As a script, it is the worker's client."""

import json
import os
from pathlib import Path

import service
from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

FOLDER = os.environ["HOST_FOLDER"]
for name in ("queue", "results"):
    Path(FOLDER, name).mkdir(exist_ok=True)

app = Celery("celery_tasks", broker="filesystem://", backend=f"file://{FOLDER}/results")
app.conf.broker_transport_options = {
    "data_folder_in": f"{FOLDER}/queue",
    "data_folder_out": f"{FOLDER}/queue",
    "control_folder": f"{FOLDER}/control",
    "polling_interval": 0.05,
}
if "HOST_IS_PATCHED" not in os.environ:
    service.agent.run_sync("nap")  # so that workers are forked from a process that has run a turn
app.task(name="refusals")(service.refusals)


@app.task(name="ask")
def ask():
    return service.agent.run_sync("nap").text


@app.task(name="stream")
def stream():
    with service.agent.open_turn_sync("hang") as turn:
        for event in turn:
            if type(event).__name__ == "CustomEvent":
                turn.stop("enough")
    return [turn.result.status, service.cleaned.pop()]


@app.task(name="overrun", soft_time_limit=2)
def overrun():
    try:
        service.agent.run_sync("hang")
    except SoftTimeLimitExceeded:
        return [service.cleaned.pop(), service.left_behind()]


if __name__ == "__main__":
    import sys

    sent = [app.tasks[name].delay() for name in sys.argv[1:]]
    print(json.dumps([each.get(timeout=60, interval=0.05) for each in sent]))
