"""A subprocess for calls that can hang or abort."""

import multiprocessing
import os
import traceback


def serve_requests(pipe):
    """Call each (function, arguments) received on `pipe` and send back its return value."""
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            pipe.send(function(*arguments))
        except Exception:
            pipe.send({"status": "runner_error", "error": traceback.format_exc()[-800:]})


class Worker:
    """One subprocess, restarted after a timeout or a crash. `initializer` runs after each start."""

    def __init__(self, initializer=None):
        self.initializer = initializer
        self.process = None

    def start_process(self):
        context = multiprocessing.get_context("spawn")
        self.pipe, child_pipe = context.Pipe()
        self.process = context.Process(target=serve_requests, args=(child_pipe,), daemon=True)
        self.process.start()
        child_pipe.close()
        if self.initializer:
            self.call_function(self.initializer, (), 300)

    def stop_process(self):
        if self.process:
            self.process.kill()
            self.process.join()
            self.process = None

    def call_function(self, function, arguments, timeout_seconds):
        if not self.process:
            self.start_process()
        try:
            self.pipe.send((function, arguments))
            if self.pipe.poll(timeout_seconds):
                return self.pipe.recv()
            failure = {"status": "timeout"}
        except EOFError, OSError:
            self.process.join(2)
            failure = {"status": "process_crash", "error": f"exit code {self.process.exitcode}"}
        self.stop_process()
        return failure
