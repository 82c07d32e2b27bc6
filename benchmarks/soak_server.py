#!/usr/bin/env python3
"""Serve two models from four gunicorn workers on loopback, with graphkiln and with ONNX Runtime. Linux only.

Every server gets the same requests at the same random times, and latency counts from when a request was due.
The servers take turns, so that a change in the machine's speed affects all alike. Memory is the proportional
set size, summed over a server's processes.
"""

from __future__ import annotations

import argparse
import os
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from casefiles import read_cases
from peers import onnxruntime_session

HOST = "127.0.0.1"
ENGINES = ("graphkiln", "onnxruntime")
WORKERS, CLIENTS, ROUNDS = 4, 16, 2
# After a fork, ONNX Runtime with a pool of threads does not exit by itself.
OPTIONS = [f"--workers={WORKERS}", "--graceful-timeout=1", "--log-level=error", "--no-control-socket"]


class Setup(NamedTuple):
    engine: str
    threads: int | None
    preload: bool

    def __str__(self) -> str:
        return f"{self.engine:13}{self.threads or 'default':<9}{'yes' if self.preload else 'no':9}"


def open_model(path: Path, engine: str, threads: int | None) -> Callable[[dict], list[np.ndarray]]:
    if engine == "graphkiln":
        import graphkiln

        program = graphkiln.compile(path, threads=threads)
        return lambda inputs: list(program.run(inputs).values())
    session = onnxruntime_session(path, threads)
    return lambda inputs: session.run(None, inputs)


def application(folders: list[str], engine: str, threads: int | None) -> Callable:
    """What gunicorn serves. `/N` runs the Nth model on its first case, and says which worker did."""
    models = [open_model(Path(folder, "model.onnx"), engine, threads) for folder in folders]
    inputs = [next(read_cases(Path(folder))).inputs for folder in folders]

    def answer(request: dict, start_response: Callable) -> list[bytes]:
        index = int(request["PATH_INFO"][1:])
        outputs = models[index](inputs[index])
        start_response("200 OK", [("Worker", str(os.getpid()))])
        return [outputs[0].tobytes()]

    return answer


@contextmanager
def serving(folders: list[str], setup: Setup) -> Iterator[tuple[int, psutil.Process]]:
    """The server's port, and its first process."""
    with socket.create_server((HOST, 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", *OPTIONS, f"--bind=fd://{listener.fileno()}"]
        command += ["--preload"] * setup.preload
        command += [f"{Path(__file__).stem}:application({folders!r}, {setup.engine!r}, {setup.threads})"]
        server = subprocess.Popen(command, cwd=Path(__file__).parent, pass_fds=[listener.fileno()])
        port = listener.getsockname()[1]
    try:
        yield port, psutil.Process(server.pid)
    finally:
        server.terminate()
        server.wait()


def ask(port: int, model: int) -> str:
    """Gives the worker that answered."""
    connection = HTTPConnection(HOST, port, timeout=60)
    connection.request("GET", f"/{model}")
    with connection.getresponse() as response:
        response.read()
        return response.headers["Worker"]


def warm_up(port: int, model: int) -> None:
    """Until every worker has run the model."""
    workers: set[str] = set()
    with ThreadPoolExecutor(WORKERS) as clients:
        while len(workers) < WORKERS:
            workers.update(clients.map(ask, [port] * WORKERS, [model] * WORKERS))


def latencies(port: int, due: np.ndarray) -> np.ndarray:
    """`due` has the times of requests, in seconds from now, with a column for each model."""
    start, result = time.perf_counter(), np.empty_like(due)

    def send(row: int, model: int) -> None:
        ask(port, model)
        result[row, model] = time.perf_counter() - start - due[row, model]

    with ThreadPoolExecutor(CLIENTS) as clients:
        sent = []
        for request in sorted(np.ndindex(due.shape), key=lambda request: due[request]):
            time.sleep(max(0, start + due[request] - time.perf_counter()))
            sent.append(clients.submit(send, *request))
    for request in sent:
        request.result()
    return result


def total_mib(server: psutil.Process) -> float:
    return sum(process.memory_full_info().pss for process in (server, *server.children())) / 2**20


def measure(folders: list[str], setups: list[Setup], due: np.ndarray) -> dict[Setup, list[float]]:
    """Prints a row for each setup. Gives the figures to compare: each model's p99, and the memory."""
    times, memory = defaultdict(list), {}
    for setup in setups * ROUNDS:
        with serving(folders, setup) as (port, server):
            for model in range(len(folders)):
                warm_up(port, model)
            times[setup].extend(latencies(port, due))
            memory[setup] = total_mib(server)
    figures = {}
    for setup in setups:
        medians, tails = np.percentile(times[setup], [50, 99], axis=0) * 1e3
        columns = "".join(f"{median:13.2f}{tail:9.2f}" for median, tail in zip(medians, tails, strict=True))
        print(f"{setup}{columns}{memory[setup]:7.0f}", flush=True)
        figures[setup] = [*tails, memory[setup]]
    return figures


def fill_cache(folder: str) -> None:
    """In a process of its own, which is gone before it could share memory with a server."""
    command = [sys.executable, "-m", "graphkiln", "run", f"{folder}/model.onnx"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("--models", nargs="+", default=["minilm_short", "ranker_mlp"])
    parser.add_argument("--rate", type=float, default=80, help="requests a second, to each model")
    parser.add_argument("--seconds", type=float, default=12, help="of requests, for each row")
    parser.add_argument("--preload", action=argparse.BooleanOptionalAction, help="by default, both")
    args = parser.parse_args()

    folders = [str((args.zoo / name).resolve()) for name in args.models]
    for folder in folders:
        fill_cache(folder)
    seconds = args.seconds / ROUNDS
    due = np.random.default_rng(0).uniform(0, seconds, (int(args.rate * seconds), len(folders)))
    print(f"{'':31}{''.join(f'{name:>22}' for name in args.models)}")
    print(f"{'engine':13}{'threads':9}{'preload':9}{'       p50 ms   p99 ms' * len(folders)}    MiB")
    worst = 0.0
    for preload in [False, True] if args.preload is None else [args.preload]:
        ours, theirs = ([Setup(engine, threads, preload) for threads in (None, 1)] for engine in ENGINES)
        figures = measure(folders, ours + theirs, due)
        for setup, rival in zip(ours, theirs, strict=True):
            worst = max(worst, *np.divide(figures[setup], figures[rival]))
    print(f"worst p99 or memory, over ONNX Runtime's with the same settings: {worst:.2f}")
    return int(worst > 1)


if __name__ == "__main__":
    sys.exit(main())
