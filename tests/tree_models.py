"""Random tree ensembles, as the attributes of ONNX's older tree operators."""

from collections import defaultdict

import numpy as np

ALL_MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
SPLITS = [-np.inf, -1.0, 0.0, 0.1, 1.0, 2.0, np.inf]


def samples(rows, dtype=np.float32):
    """Five features that often equal a split, or are missing."""
    return np.random.default_rng(rows).choice([*SPLITS, np.nan, -0.0, 0.5, -3], (rows, 5)).astype(dtype)


def forest(prefix, trees, voted=lambda tree: [0], *, modes=ALL_MODES, depth=5, lowest=-1.0):
    """`prefix` is "target" or "class". `voted(tree)` lists the targets of that tree's leaves."""
    random, columns = np.random.default_rng(trees), defaultdict(list)
    for tree in range(trees):
        depths = [0]
        for index, level in enumerate(depths):
            is_leaf = level == depth or random.random() < 0.2
            row = {
                "treeids": tree,
                "nodeids": index,
                "modes": "LEAF" if is_leaf else f"BRANCH_{random.choice(modes)}",
                "featureids": int(random.integers(5)),
                "values": float(random.choice(SPLITS)),
                "missing_value_tracks_true": int(random.integers(2)),
                "truenodeids": 0 if is_leaf else len(depths),
                "falsenodeids": 0 if is_leaf else len(depths) + 1,
            }
            depths += [] if is_leaf else [level + 1] * 2
            for name, value in row.items():
                columns[f"nodes_{name}"].append(value)
            for target in voted(tree) if is_leaf else ():
                vote = {
                    "treeids": tree,
                    "nodeids": index,
                    "ids": target,
                    "weights": random.uniform(lowest, 1) / trees,
                }
                for name, value in vote.items():
                    columns[f"{prefix}_{name}"].append(value)
    return {"domain": "ai.onnx.ml", **columns}
