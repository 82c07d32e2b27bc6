"""Races classical models against ONNX Runtime, and checks that the answers agree.

Needs `pip install onnxruntime scikit-learn skl2onnx lightgbm onnxmltools`.
"""

import argparse
import statistics
import sys
from functools import partial

import peers  # first, since it turns telemetry off

# isort: split
import lightgbm
import numpy as np
import onnxmltools
import skl2onnx
from measuring import in_turns, warm_mean
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import graphkiln

FEATURES = 100
QUERIES, DOCUMENTS = 200, 50
ROUNDS, ROUND_SECONDS = 15, 0.05


def documents(count, seed):
    """Features with gaps, the last of them a category, and a relevance grade from 0 to 4."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((count, FEATURES)).astype(np.float32)
    x[:, -1] = random.integers(0, 12, count)
    quality = np.tanh(x[:, :20] * x[:, 20:40] + x[:, 40:60]).sum(1) + 2 * (x[:, -1] % 3)
    x[:, :-1][random.random((count, FEATURES - 1)) < 0.03] = np.nan
    return x, np.digitize(quality, [0, 2.5, 5, 7])


def lightgbm_ranker(x, grades):
    ranker = lightgbm.LGBMRanker(n_estimators=500, random_state=0, n_jobs=1, verbose=-1)
    ranker.fit(x, grades, group=[DOCUMENTS] * QUERIES, categorical_feature=[FEATURES - 1])
    return onnxmltools.convert_lightgbm(ranker, initial_types=[("x", FloatTensorType([None, FEATURES]))])


def scikit_learn_pipeline(x, grades):
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((numbers, list(range(FEATURES - 1))), (OneHotEncoder(), [FEATURES - 1]))
    pipeline = make_pipeline(columns, RandomForestClassifier(100, max_depth=10, random_state=0))
    return skl2onnx.to_onnx(pipeline.fit(x, grades), x[:1], options={"zipmap": False})


def median_seconds(*calls):
    turns = in_turns(calls, partial(warm_mean, seconds=ROUND_SECONDS), ROUNDS, pause=0.05)
    return map(statistics.median, turns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    print(f"{'model':24}{'rows':>6}{'graphkiln, us':>16}{'ONNX Runtime, us':>19}{'speed-up':>10}")
    for export in lightgbm_ranker, scikit_learn_pipeline:
        model = export(*documents(QUERIES * DOCUMENTS, seed=0)).SerializeToString()
        program = graphkiln.compile(model, threads=threads)
        session = peers.onnxruntime_session(model, threads)
        for rows in 1, 1000:
            feeds = dict.fromkeys(program.inputs, documents(rows, seed=1)[0])
            for ours, theirs in zip(program.run(feeds).values(), session.run(None, feeds), strict=True):
                if ours.shape != theirs.shape or not np.allclose(ours, theirs, rtol=1e-4, atol=1e-5):
                    sys.exit(f"{export.__name__} disagrees with ONNX Runtime at {rows} rows")
            ours, theirs = median_seconds(partial(program.run, feeds), partial(session.run, None, feeds))
            print(f"{export.__name__:24}{rows:6}{ours * 1e6:16.1f}{theirs * 1e6:19.1f}{theirs / ours:10.2f}")


if __name__ == "__main__":
    main()
