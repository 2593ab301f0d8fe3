import operator
import os
import threading
import time
from concurrent.futures import CancelledError

import psutil
import pytest

from ce_detector.patching.job import PatchJob
from ce_detector.patching.trainer_process import WorkerProcess


def test_job_is_pickled_even_if_it_gains_an_attribute_during_pickling():
    job, trainer = PatchJob(None, [], "jet"), WorkerProcess()

    class JobMutator:
        def __reduce__(self):
            vars(job)["cached"] = 1
            return int, ()

    job.examples.append(JobMutator())
    try:
        assert trainer(operator.attrgetter("class_name", "examples"), job) == ("jet", [0])
        assert not job.examples
    finally:
        trainer.close()


def test_cancellation_kills_the_job_and_the_next_job_runs_at_the_callers_priority():
    trainer, cancellation = WorkerProcess(), threading.Event()
    try:
        process_id = trainer(os.getpid, cancellation=cancellation)
        threading.Timer(0.2, cancellation.set).start()
        with pytest.raises(CancelledError):
            trainer(time.sleep, 60, cancellation=cancellation)
        assert not psutil.pid_exists(process_id)
        assert trainer(os.nice, 0) == os.nice(0)
    finally:
        trainer.close()
