"""Train, explain, save and load models with the installed catboost wheel."""

import tempfile
from pathlib import Path

import catboost
import catboost.utils
import numpy as np

SETTINGS = {
    "iterations": 60,
    "depth": 4,
    "learning_rate": 0.3,
    "random_seed": 0,
    "thread_count": 2,
    "verbose": False,
    "allow_writing_files": False,
}
COLOURS = {"red": 1.0, "green": -1.0, "blue": 0.5, "grey": -0.5}
VERDICTS = {"excellent": 1.0, "dreadful": -1.0}
FILLERS = ("film", "book", "play", "song")


def require(condition: object, failure: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def make_pool(rows: int, seed: int) -> catboost.Pool:
    """Each kind of feature holds a part of the answer, so accuracy needs all three."""
    random = np.random.RandomState(seed)
    table, labels = [], []
    for _ in range(rows):
        number = random.uniform(-2, 2)
        colour, verdict = str(random.choice(list(COLOURS))), str(random.choice(list(VERDICTS)))
        table.append([number, colour, f"a {verdict} {random.choice(FILLERS)}"])
        labels.append(int(number + COLOURS[colour] + VERDICTS[verdict] > 0))
    return catboost.Pool(table, labels, cat_features=[1], text_features=[2])


def check_accuracy(model: catboost.CatBoostClassifier, pool: catboost.Pool, what: str) -> None:
    accuracy = np.mean(model.predict(pool) == pool.get_label())
    require(accuracy > 0.95, f"{what}: the accuracy on held-out rows is only {accuracy:.3f}")
    print(f"{what}: accuracy {accuracy:.3f} on held-out rows")


def check_shap_values(model: catboost.CatBoostClassifier, pool: catboost.Pool) -> None:
    shap = model.get_feature_importance(pool, type="ShapValues", thread_count=2)
    raw = model.predict(pool, prediction_type="RawFormulaVal")
    require(np.allclose(shap.sum(axis=1), raw, atol=1e-6), "SHAP values do not add up")
    require(np.abs(shap[:, :-1]).mean(axis=0).min() > 0.1, "SHAP values ignore a feature")
    print("SHAP values: add up to the predictions")


def check_save_and_load(model: catboost.CatBoostClassifier, pool: catboost.Pool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        saved = str(Path(folder, "model.cbm"))
        model.save_model(saved)
        restored = catboost.CatBoostClassifier().load_model(saved)
    same = np.array_equal(restored.predict_proba(pool), model.predict_proba(pool))
    require(same, "the reloaded model predicts differently")
    print("save and load: same predictions")


def check_gpu(train: catboost.Pool, held_out: catboost.Pool) -> None:
    if Path("/dev/nvidiactl").exists() and catboost.utils.get_gpu_device_count():
        model = catboost.CatBoostClassifier(**SETTINGS, task_type="GPU").fit(train)
        check_accuracy(model, held_out, "on the GPU")


def main() -> None:
    print(f"catboost {catboost.__version__}")
    train, held_out = make_pool(2000, seed=0), make_pool(500, seed=1)
    model = catboost.CatBoostClassifier(**SETTINGS).fit(train)
    check_accuracy(model, held_out, "numeric, categorical and text features")
    check_shap_values(model, held_out)
    check_save_and_load(model, held_out)
    # This makes catboost budget by how much memory it believes that it already uses.
    limited = catboost.CatBoostClassifier(**SETTINGS, used_ram_limit="2gb").fit(train)
    check_accuracy(limited, held_out, "with used_ram_limit")
    check_gpu(train, held_out)


if __name__ == "__main__":
    main()
