"""Score Parquet files with Ray Data, on this machine or on a cluster.

    pip install 'ray[data]'
    python examples/score_parquet.py model.onnx rows/ scored/ --actors 4 --cpus 2 [--address ray://head:10001]

Each input of the model is the column of that name, and each output becomes a new column. The model is
compiled once, here: actors get the pickled program, with its code. On a cluster, every node needs the same
graphkiln and both folders, and `--cpu` should name what the oldest node can run.
"""

import argparse

import numpy as np
import ray

import graphkiln


class Scorer:
    def __init__(self, program: ray.ObjectRef) -> None:
        self.program: graphkiln.Program = ray.get(program)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        inputs = {
            name: _dense(batch[name]).astype(spec.dtype, copy=False)
            for name, spec in self.program.inputs.items()
        }
        return batch | self.program.run(inputs)


def _dense(column: np.ndarray) -> np.ndarray:
    """A column of lists arrives as an array of arrays."""
    return np.stack(column) if isinstance(column[0], np.ndarray) and column.dtype == object else column


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("source")
    parser.add_argument("destination")
    parser.add_argument("--address", default="local", help="a Ray cluster; by default, a new local instance")
    parser.add_argument("--actors", type=int, default=1)
    parser.add_argument("--cpus", type=int, default=1, help="for each actor, which runs that many threads")
    parser.add_argument("--cpu", help="an instruction set, such as x86-64-v3")
    parser.add_argument("--batch-size", type=int, default=1024)
    args = parser.parse_args()

    program = graphkiln.compile(args.model, threads=args.cpus, cpu=args.cpu)
    ray.init(args.address, ignore_reinit_error=True)
    scored = ray.data.read_parquet(args.source).map_batches(
        Scorer,
        fn_constructor_args=[ray.put(program)],
        compute=ray.data.ActorPoolStrategy(size=args.actors),
        num_cpus=args.cpus,
        batch_size=args.batch_size,
    )
    scored.write_parquet(args.destination)


if __name__ == "__main__":
    main()
