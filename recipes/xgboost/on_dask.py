"""Train and predict with the installed xgboost wheel on a local Dask cluster."""

import ctypes
import fcntl
import os
import socket
import struct
import subprocess
import sys
import warnings

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import dask
import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import xgboost
import xgboost.dask
from distributed import Client, LocalCluster, wait
from distributed.utils import get_mp_context

WORKERS = 6  # from 2025.4 on, Dask lists only five unless it is asked for all
ROWS = 12_000
LOOPBACK = "127.0.0.1"
SETTINGS = {"objective": "binary:logistic", "tree_method": "hist", "max_depth": 6, "nthread": 1}


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def enter_network_with_a_route() -> None:
    """xgboost 2.1's tracker starts only if there is a route to 10.255.255.255, even on loopback.

    The sandbox has none. So make a network of our own, in which that address is loopback too.
    """
    new_user_and_network = 0x10000000 | 0x40000000
    set_flags, set_address, set_netmask, up = 0x8914, 0x8916, 0x891C, 1
    if ctypes.CDLL(None).unshare(new_user_and_network) == 0:
        with socket.socket() as control:
            fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))
            for request, value in ((set_address, "10.0.0.1"), (set_netmask, "254.0.0.0")):
                fields = b"lo:1", socket.AF_INET, socket.inet_aton(value)
                fcntl.ioctl(control, request, struct.pack("16sH2x4s16x", *fields))


def local_cluster() -> LocalCluster:
    # Forking each worker from one process that has the imports is several times cheaper.
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"})
    get_mp_context().set_forkserver_preload(["distributed", "dask.dataframe", "xgboost.dask"])
    # Left alone, xgboost's tracker listens on the machine's outward address.
    dask.config.set({"xgboost.scheduler_address": LOOPBACK})
    warnings.filterwarnings("ignore", "Use `coll_cfg`")
    return LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        memory_limit=0,
        host=LOOPBACK,
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
    )


def spread(client: Client, *collections: object) -> list:
    """Persisted data, with some of it on every worker."""
    persisted = client.persist(list(collections))
    wait(persisted)
    client.rebalance()
    return persisted


def check_accuracy(what: str, predictions: np.ndarray, labels: np.ndarray) -> None:
    accuracy = np.mean((predictions > 0.5) == labels)
    require(accuracy > 0.93, f"{what}: the accuracy on held-out rows is only {accuracy:.3f}")
    print(f"{what}: accuracy on held-out rows {accuracy:.3f}")


def main() -> None:
    print(f"xgboost {xgboost.__version__}, dask {dask.__version__}")
    features = np.random.RandomState(0).uniform(-1, 1, (ROWS + 3000, 6))
    labels = (features[:, 0] * features[:, 1] + features[:, 2] / 2 > 0).astype(int)
    held_out = dask.array.from_array(features[ROWS:], chunks=(500, -1))
    parts = 2 * WORKERS

    with local_cluster() as cluster, Client(cluster) as client:
        client.wait_for_workers(WORKERS)
        x, y = spread(
            client,
            dask.array.from_array(features[:ROWS], chunks=(ROWS // parts, -1)) + 0,
            dask.array.from_array(labels[:ROWS], chunks=ROWS // parts) + 0,
        )
        matrix = xgboost.dask.DaskDMatrix(client, x, y)
        print(f"{len(matrix.worker_map)} of {WORKERS} workers hold training data")
        require(len(matrix.worker_map) > 1, "the data did not spread over the workers")
        booster = xgboost.dask.train(client, SETTINGS, matrix, num_boost_round=20)["booster"]
        predictions = xgboost.dask.predict(client, booster, held_out).compute()
        check_accuracy("arrays", predictions, labels[ROWS:])
        alone = booster.predict(xgboost.DMatrix(features[ROWS:]))
        require(
            np.allclose(predictions, alone), "the cluster predicts differently from one process"
        )

        table = pd.DataFrame(features, columns=list("abcdef")).assign(label=labels)
        (frame,) = spread(client, dask.dataframe.from_pandas(table[:ROWS], npartitions=parts))
        classifier = xgboost.dask.DaskXGBClassifier(n_estimators=20, n_jobs=1, tree_method="hist")
        classifier.fit(frame[list("abcdef")], frame["label"])
        unseen = dask.dataframe.from_pandas(table[ROWS:][list("abcdef")], npartitions=WORKERS)
        check_accuracy("data frames", np.asarray(classifier.predict(unseen)), labels[ROWS:])


if __name__ == "__main__":
    if xgboost.__version__.startswith("2.1.") and "--again" not in sys.argv:
        again = [*sys.orig_argv, "--again"]  # only a process with one thread may change its network
        sys.exit(subprocess.call(again, preexec_fn=enter_network_with_a_route))
    main()
