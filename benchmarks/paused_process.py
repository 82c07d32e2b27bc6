"""An engine's own process, which is paused between requests so that its threads cannot slow a rival."""

import multiprocessing
import os
import signal


class PausedProcess:
    """Runs `serve(*arguments, pipe)` until the end of a `with` block."""

    def __init__(self, serve, *arguments):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(*arguments, theirs))
        self._process.start()
        theirs.close()

    def reply(self):
        """Waits for its next message, and then pauses it."""
        message = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return message

    def ask(self, request):
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(request)
        return self.reply()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
