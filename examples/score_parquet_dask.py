"""Score Parquet files with Dask, on this machine or on a cluster.

    pip install 'dask[distributed]' pyarrow
    python examples/score_parquet_dask.py model.onnx rows/ scored/ --workers 4 [--address tcp://head:8786]

Each input of the model is the column of that name, and each output becomes a new column. The model is
compiled once, here: workers get the pickled program, with its code. On a cluster, every node needs the same
graphkiln and both folders, and `--cpu` should name what the oldest node can run.

A task scores one row group, and writes one file whose name depends only on that group. The file appears whole
or not at all. So when a worker dies and Dask runs its tasks again, no row is lost or written twice.
"""

import argparse
import os
import uuid
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from dask.distributed import Client, LocalCluster

import graphkiln


def score_group(program: graphkiln.Program, source: Path, group: int, result: Path) -> int:
    table = pq.ParquetFile(source).read_row_group(group)
    inputs = {
        name: _dense(table[name].combine_chunks()).astype(spec.dtype, copy=False)
        for name, spec in program.inputs.items()
    }
    for name, output in program.run(inputs).items():
        table = table.append_column(name, _column(output))
    partial = result.with_name(f".{uuid.uuid4()}.partial")  # Parquet's readers skip hidden files
    pq.write_table(table, partial)
    os.replace(partial, result)
    return len(table)


def _dense(column: pa.Array) -> np.ndarray:
    """Each level of lists becomes an axis."""
    if not hasattr(column.type, "value_field"):
        if column.null_count and not pa.types.is_floating(column.type):
            raise ValueError("only a column of floats may have nulls, which become NaN")
        return column.to_numpy(zero_copy_only=False)
    lengths = np.unique(column.value_lengths().fill_null(-1))
    if len(lengths) != 1 or lengths[0] < 0:
        raise ValueError("the lists in a column must all be there, and have one length")
    items = _dense(column.flatten())
    return items.reshape(len(column), lengths[0], *items.shape[1:])


def _column(array: np.ndarray) -> pa.Array:
    if array.ndim == 1:
        return pa.array(array)
    return pa.FixedSizeListArray.from_arrays(_column(array.reshape(-1, *array.shape[2:])), array.shape[1])


def score(client: Client, program: graphkiln.Program, source: Path, destination: Path) -> int:
    """Gives the number of rows."""
    source, destination = source.resolve(), destination.resolve()
    destination.mkdir(parents=True, exist_ok=True)
    if any(destination.iterdir()):
        raise SystemExit(f"{destination} is not empty")
    # The scheduler keeps a task, and can run it again. Scattered data would die with its worker.
    shared = client.submit(lambda: program, pure=False)
    tasks = []
    for file in sorted(source.glob("*.parquet")) if source.is_dir() else [source]:
        metadata = pq.read_metadata(file)
        for group in (x for x in range(metadata.num_row_groups) if metadata.row_group(x).num_rows):
            result = destination / f"{file.stem}-{group:05}.parquet"
            tasks.append(client.submit(score_group, shared, file, group, result, pure=False))
    return sum(client.gather(tasks))


def local_cluster(workers: int) -> LocalCluster:
    """Only this machine can reach it. Dask opens an HTTP port even with no dashboard."""
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", scheduler_kwargs=scheduler)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("destination", type=Path)
    parser.add_argument("--address", help="a Dask scheduler; by default, a new local cluster")
    parser.add_argument("--workers", type=int, default=1, help="of a local cluster")
    parser.add_argument("--cpus", type=int, default=1, help="for each worker, which runs that many threads")
    parser.add_argument("--cpu", help="an instruction set, such as x86-64-v3")
    args = parser.parse_args()

    program = graphkiln.compile(args.model, threads=args.cpus, cpu=args.cpu)
    with ExitStack() as running:
        cluster = args.address or running.enter_context(local_cluster(args.workers))
        rows = score(running.enter_context(Client(cluster)), program, args.source, args.destination)
    print(f"scored {rows} rows")


if __name__ == "__main__":
    main()
