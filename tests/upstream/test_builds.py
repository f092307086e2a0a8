"""The real upstream sources through the real command. Hours of CPU time from a cold cache."""

import json
import subprocess
import sys

import pytest

from tests.support.projects import write_tree

pytestmark = pytest.mark.upstream

TOLERANCE = 1e-9
PREDICT = """
    import json
    import catboost, numpy, pandas

    random = numpy.random.default_rng(0)
    rows = 2000
    frame = pandas.DataFrame(random.normal(size=(rows, 4)), columns=list("abcd"))
    frame["colour"] = random.choice(["red", "green", "blue"], rows)
    frame["review"] = [" ".join(random.choice(["good", "bad", "so", "very"], 4)) for _ in frame.a]
    score = frame.a * frame.b + (frame.colour == "red") + frame.review.str.count("good")
    pool = catboost.Pool(frame, score > 1.2, cat_features=["colour"], text_features=["review"])
    model = catboost.CatBoostClassifier(
        iterations=100, random_seed=7, thread_count=2, verbose=False, allow_writing_files=False
    ).fit(pool)
    print(json.dumps(model.predict_proba(pool)[:, 1].tolist()))
"""
# Each of these needs a library of which the tuning leaves parts out.
FEATURES = """
    import catboost, numpy, pandas

    random = numpy.random.default_rng(0)
    frame = pandas.DataFrame(random.normal(size=(300, 3)), columns=list("abc"))
    settings = dict(iterations=20, thread_count=2, verbose=False, allow_writing_files=False)
    model = catboost.CatBoostClassifier(**settings).fit(frame, (frame.a > 0).astype(int))
    for format in ("onnx", "coreml", "pmml", "json", "cpp", "python"):
        model.save_model(f"model.{format}", format=format)
    for format in ("onnx", "coreml", "json"):
        loaded = catboost.CatBoost().load_model(f"model.{format}", format=format)
        print(format, loaded.predict(frame.to_numpy())[:3].round(5))
    pool = catboost.Pool(frame, frame.a)
    pool.quantize()
    pool.save("pool.bin")
    loaded = catboost.Pool("quantized://pool.bin")
    print(catboost.CatBoostRegressor(**settings).fit(loaded).predict(frame)[:3].round(9))
    frame["vector"] = list(random.normal(size=(300, 4)) + frame.a.to_numpy()[:, None])
    classes = (frame.a + frame.b).round().clip(-1, 1)
    pool = catboost.Pool(frame, classes, embedding_features=["vector"])
    print(catboost.CatBoostClassifier(**settings).fit(pool).predict_proba(pool)[:2].round(9))
"""
MEMORY = """
    import catboost, numpy

    features = numpy.random.default_rng(0).normal(size=(500, 4))
    for limit in ("1kb", "1000gb"):
        print("limit", limit, flush=True)
        catboost.CatBoostRegressor(
            iterations=2, used_ram_limit=limit, allow_writing_files=False, logging_level="Verbose"
        ).fit(features, features[:, 0])
"""


def run_script(cli, folder, text, profile, package, python="3.11"):
    write_tree(folder, {"script.py": text})
    options = ("--profile", profile, "--python", python, "--with", package)
    result = cli("run", *options, "--", "python", "script.py", cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("source", "python"),
    [("xgboost==3.2.0", "3.11"), ("xgboost==3.4.1", "3.12"), ("lightgbm==4.7.0", "3.11")],
)
def test_trains_with_openmp_on_glibc_2_17(build, source, python):
    wheel = build(source, "manylinux_2_17", python)
    assert (wheel["test"]["glibc"], wheel["test"]["isolation"]) == ("2.17", "sandbox")
    assert "OpenMP" in wheel["test"]["output"]
    auditwheel = [sys.executable, "-m", "auditwheel", "show", "--json", wheel["path"]]
    assert json.loads(subprocess.check_output(auditwheel))["overall_tag"] == "manylinux_2_17_x86_64"
    assert wheel["path"].endswith("manylinux_2_17_x86_64.whl")


@pytest.fixture(scope="module", params=["catboost==1.2.10", "catboost==1.2.8"])
def catboost(request, build):
    wheel = build(request.param, "occlum")
    assert wheel["test"]["isolation"] == "simulation"
    return request.param, wheel["path"]


def test_catboost_in_the_simulation_predicts_what_the_official_wheel_does(cli, tmp_path, catboost):
    release, wheel = catboost
    ours = json.loads(run_script(cli, tmp_path, PREDICT, "occlum", wheel).stdout)
    theirs = json.loads(run_script(cli, tmp_path, PREDICT, "manylinux_2_28", release).stdout)
    difference = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"{release}: the largest difference in probability is {difference}")
    assert min(ours) < 0.1 and max(ours) > 0.9
    assert difference <= TOLERANCE


def test_exports_pools_and_embeddings_agree_with_the_official_wheel(cli, tmp_path, catboost):
    release, wheel = catboost
    ours = run_script(cli, tmp_path, FEATURES, "occlum", wheel).stdout
    assert "onnx [" in ours
    assert ours == run_script(cli, tmp_path, FEATURES, "manylinux_2_28", release).stdout


def test_a_catboost_bundle_trains_from_its_staged_tree(cli, tmp_path, catboost):
    result = cli("bundle", catboost[1], "-o", tmp_path, "--format", "json")
    assert result.returncode == 0, result.stderr
    bundle = json.loads(result.stdout)
    print(bundle["peak"], bundle["resources"])
    assert "SHAP values: add up" in bundle["test"]["output"]
    assert "simulation" in bundle["test"]["summary"]


@pytest.mark.parametrize("profile", ["occlum", "manylinux_2_28"])
def test_patched_catboost_still_sees_its_memory_use(cli, tmp_path, catboost, profile):
    result = run_script(cli, tmp_path, MEMORY, profile, catboost[1])
    assert "using more CPU RAM" in result.stdout + result.stderr
