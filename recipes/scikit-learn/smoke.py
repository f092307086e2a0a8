"""Fit, check, save and load models with the installed scikit-learn wheel."""

import os
import pickle
import time
from pathlib import Path

# With no BLAS threads, any work off the main thread is scikit-learn's.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["OMP_NUM_THREADS"] = "2"

import numpy as np
import sklearn
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def work_of_other_threads() -> float:
    """Their CPU time. Where those clocks tell the time of day, as in Gramine, their number."""
    if time.process_time() > time.time() / 2:
        return len(list(Path("/proc/self/task").iterdir()))
    return time.process_time() - time.thread_time()


def check_clusters(random: np.random.RandomState) -> None:
    """k-means runs on OpenMP's threads, and calls SciPy's BLAS from them."""
    groups = random.randint(4, size=20_000)
    points = 10 * np.eye(4)[groups] + random.normal(size=(len(groups), 4))
    others_before = work_of_other_threads()
    found = KMeans(4, n_init=3, random_state=0).fit_predict(points)
    worked = work_of_other_threads() - others_before
    require(adjusted_rand_score(groups, found) > 0.99, "k-means missed four clear clusters")
    require(worked > 0.001, "only the main thread did any work, so it was built without OpenMP")
    print("OpenMP: several threads ran")


def check_classifiers(random: np.random.RandomState) -> None:
    features = random.uniform(-1, 1, (2500, 3))
    labels = features[:, 0] * features[:, 1] + features[:, 2] / 2 > 0
    train, held_out = slice(None, 2000), slice(2000, None)
    for model in (
        HistGradientBoostingClassifier(max_iter=30, learning_rate=0.3),
        RandomForestClassifier(20, random_state=0),
        KNeighborsClassifier(),
        SVC(),
    ):
        name = type(model).__name__
        predictions = model.fit(features[train], labels[train]).predict(features[held_out])
        accuracy = np.mean(predictions == labels[held_out])
        require(accuracy > 0.9, f"{name} is right on only {accuracy:.3f} of the held-out rows")
        restored = pickle.loads(pickle.dumps(model)).predict(features[held_out])
        require(np.array_equal(restored, predictions), f"the reloaded {name} predicts differently")
        print(f"{name}: accuracy {accuracy:.3f} on held-out rows, and the same once reloaded")


def main() -> None:
    print(f"scikit-learn {sklearn.__version__}")
    random = np.random.RandomState(0)
    check_clusters(random)
    check_classifiers(random)


if __name__ == "__main__":
    main()
