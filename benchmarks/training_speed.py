"""Time training with our wheel against the official one, in turns, in the same sandbox.

python benchmarks/training_speed.py dist/xgboost-3.2.0-*.whl xgboost-cpu==3.2.0
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

DATA = """
import hashlib, time, numpy
random = numpy.random.default_rng(0)
x = random.normal(size=(200_000, 50)).astype("float32")
y = (x[:, 0] * x[:, 1] + numpy.sin(x[:, 2]) + random.normal(size=len(x)) > 0).astype(int)
"""
TRAINING = {
    "xgboost": """
import xgboost
started = time.perf_counter()
model = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(x, y), 100)
seconds, predictions = time.perf_counter() - started, model.predict(xgboost.DMatrix(x))
""",
    "catboost": """
import catboost
started = time.perf_counter()
model = catboost.CatBoostClassifier(iterations=100, verbose=False, allow_writing_files=False)
model.fit(x, y)
seconds, predictions = time.perf_counter() - started, model.predict_proba(x)
""",
}
REPORT = "print(seconds, hashlib.sha256(predictions.tobytes()).hexdigest()[:12])"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("official")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    code = DATA + TRAINING[arguments.wheel.name.partition("-")[0]] + REPORT
    runs: dict[str, list[list[str]]] = {str(arguments.wheel): [], arguments.official: []}
    for _ in range(arguments.runs):
        for package, results in runs.items():
            command = ["run", "--profile", "manylinux_2_28", "--with", package, "--", "python"]
            printed = subprocess.check_output(
                [sys.executable, "-m", "buildkit", *command, "-c", code]
            )
            results.append(printed.decode().split())
    medians = [statistics.median(float(run[0]) for run in results) for results in runs.values()]
    for (package, results), median in zip(runs.items(), medians, strict=True):
        print(f"{package}: {median:.2f} s, predictions {', '.join({run[1] for run in results})}")
    print(f"ratio {medians[0] / medians[1]:.3f}")


if __name__ == "__main__":
    main()
