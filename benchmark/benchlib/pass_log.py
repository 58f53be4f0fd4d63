"""Imported by a real scheduler: appends each of its passes to the file $PASS_LOG."""

import json
import os
import time

from sglang.srt.managers.scheduler import Scheduler

receive, process = Scheduler.ingest_requests, Scheduler.process_batch_result


def timed_receive(scheduler):
    scheduler.pass_began = time.perf_counter()
    return receive(scheduler)


def logged_process(scheduler, batch, result):
    ends = batch.seq_lens_cpu.tolist()
    if batch.forward_mode.is_decode():
        work = [], ends
    else:
        work = list(zip(batch.prefix_lens, ends, strict=True)), []
    process(scheduler, batch, result)
    seconds = time.perf_counter() - scheduler.pass_began
    with open(os.environ["PASS_LOG"], "a") as log:
        print(json.dumps([*work, seconds]), file=log)


Scheduler.ingest_requests = timed_receive
Scheduler.process_batch_result = logged_process
