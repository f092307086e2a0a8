"""Train, check, save and load a model with the installed lightgbm wheel."""

import ctypes
import os
import tempfile
import time
from importlib import metadata
from pathlib import Path

# With no BLAS threads, any work off the main thread is lightgbm's.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import lightgbm
import numpy as np

THREADS = 2


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def check_own_library(library: ctypes.CDLL) -> None:
    """lightgbm searches several folders, and takes the first library that it finds."""
    loaded = Path(library._name).resolve()
    installed = {
        Path(str(file.locate())).resolve()
        for distribution in metadata.distributions()
        if distribution.name.lower().startswith("lightgbm")
        for file in distribution.files or ()
    }
    require(loaded in installed, f"{loaded} was loaded, which is not the wheel's own library")
    print(f"library: the wheel's own {loaded.name}")


def work_of_other_threads() -> float:
    """Their CPU time. Where those clocks tell the time of day, as in Gramine, their number."""
    if time.process_time() > time.time() / 2:
        return len(list(Path("/proc/self/task").iterdir()))
    return time.process_time() - time.thread_time()


def check_threads(library: ctypes.CDLL, others_before: float) -> None:
    if hasattr(library, "omp_get_max_threads"):
        worked = work_of_other_threads() - others_before
        require(worked > 0.001, "OpenMP is loaded, but only the main thread did any training")
        print("OpenMP: several threads ran")
    else:
        print("OpenMP: no runtime is loaded")


def main() -> None:
    print(f"lightgbm {lightgbm.__version__}")
    library = lightgbm.basic._LIB
    check_own_library(library)

    features = np.random.RandomState(0).uniform(-1, 1, (24_000, 8))
    labels = (features[:, 0] * features[:, 1] + features[:, 2] / 2 > 0).astype(float)
    train, held_out = slice(None, 20_000), slice(20_000, None)
    others_before = work_of_other_threads()
    settings = {
        "objective": "binary",
        "learning_rate": 0.3,
        "num_threads": THREADS,
        "deterministic": True,
        "force_row_wise": True,
        "seed": 0,
        "verbosity": -1,
    }
    rows = lightgbm.Dataset(features[train], labels[train])
    model = lightgbm.train(settings, rows, num_boost_round=30)
    check_threads(library, others_before)

    predictions = model.predict(features[held_out])
    accuracy = np.mean((predictions > 0.5) == labels[held_out])
    require(accuracy > 0.95, f"the accuracy on held-out rows is only {accuracy:.3f}")
    print(f"accuracy on held-out rows: {accuracy:.3f}")

    with tempfile.TemporaryDirectory() as folder:
        saved = str(Path(folder, "model.txt"))
        model.save_model(saved)
        restored = lightgbm.Booster(model_file=saved).predict(features[held_out])
    require(np.array_equal(restored, predictions), "the reloaded model predicts differently")
    print("save and load: same predictions")


if __name__ == "__main__":
    main()
