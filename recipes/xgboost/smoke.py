"""Train, check, save and load a model with the installed xgboost wheel."""

import ctypes
import os
import tempfile
import time
from importlib import metadata
from pathlib import Path

# With no BLAS threads, any work off the main thread is xgboost's.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import xgboost

THREADS = 2


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def check_own_library(library: ctypes.CDLL) -> None:
    """xgboost searches several folders, and takes the first library that it finds."""
    loaded = Path(library._name).resolve()
    installed = {
        Path(str(file.locate())).resolve()
        for distribution in metadata.distributions()
        if distribution.name.lower().startswith("xgboost")
        for file in distribution.files or ()
    }
    require(loaded in installed, f"{loaded} was loaded, which is not the wheel's own library")
    print(f"library: the wheel's own {loaded.name}")


def work_of_other_threads() -> float:
    """Their CPU time. Where those clocks tell the time of day, as in Gramine, their number."""
    if time.process_time() > time.time() / 2:
        return len(list(Path("/proc/self/task").iterdir()))
    return time.process_time() - time.thread_time()


def usable_cpus() -> int:
    """xgboost starts no more threads than the affinity mask and the cgroup's quota allow."""
    cpus = len(os.sched_getaffinity(0))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        files = [Path("/sys/fs/cgroup", name) for name in names]
        if all(file.exists() for file in files):
            quota, period = " ".join(file.read_text() for file in files).split()
            if quota.isdigit():
                cpus = min(cpus, int(quota) // int(period))
    return cpus


def check_threads(library: ctypes.CDLL, others_before: float) -> None:
    if not hasattr(library, "omp_get_max_threads"):
        print("OpenMP: no runtime is loaded")
    elif usable_cpus() < THREADS:
        print("OpenMP: loaded, but not checked, since only one CPU may be used")
    else:
        worked = work_of_other_threads() - others_before
        require(worked > 0.001, "OpenMP is loaded, but only the main thread did any training")
        print("OpenMP: several threads ran")


def check_gpu(settings: dict[str, object], rows: xgboost.DMatrix, on_cpu: xgboost.Booster) -> None:
    built = xgboost.build_info()
    if not built["USE_CUDA"]:
        return
    version = ".".join(map(str, built["CUDA_VERSION"]))
    if not Path("/dev/nvidiactl").exists():
        print(f"CUDA {version}: built in, but not run, since there is no GPU here")
        return
    model = xgboost.train(settings | {"device": "cuda"}, rows, num_boost_round=30)
    # Without a usable GPU, xgboost only warns and trains on the CPU.
    require('"device":"cuda' in model.save_config(), "the model was not trained on the GPU")
    agreement = np.mean((model.predict(rows) > 0.5) == (on_cpu.predict(rows) > 0.5))
    require(agreement > 0.98, f"the GPU's model agrees with the CPU's on only {agreement:.3f}")
    print(f"CUDA {version}: trained on the GPU")


def main() -> None:
    print(f"xgboost {xgboost.__version__}")
    library = xgboost.core._LIB
    check_own_library(library)

    features = np.random.RandomState(0).uniform(-1, 1, (24_000, 8))
    labels = (features[:, 0] * features[:, 1] + features[:, 2] / 2 > 0).astype(float)
    train, held_out = slice(None, 20_000), slice(20_000, None)
    others_before = work_of_other_threads()
    settings = {"objective": "binary:logistic", "max_depth": 6, "nthread": THREADS, "seed": 0}
    rows = xgboost.DMatrix(features[train], labels[train], nthread=THREADS)
    model = xgboost.train(settings, rows, num_boost_round=30)
    check_threads(library, others_before)

    predictions = model.predict(xgboost.DMatrix(features[held_out]))
    accuracy = np.mean((predictions > 0.5) == labels[held_out])
    require(accuracy > 0.95, f"the accuracy on held-out rows is only {accuracy:.3f}")
    print(f"accuracy on held-out rows: {accuracy:.3f}")

    with tempfile.TemporaryDirectory() as folder:
        saved = str(Path(folder, "model.ubj"))
        model.save_model(saved)
        restored = xgboost.Booster(model_file=saved).predict(xgboost.DMatrix(features[held_out]))
    require(np.array_equal(restored, predictions), "the reloaded model predicts differently")
    print("save and load: same predictions")
    check_gpu(settings, rows, model)


if __name__ == "__main__":
    main()
