"""A model's service, from its requirements file to a prediction on each target."""

import json
import re
from pathlib import Path

import pytest

from tests.support.projects import write_tree
from tests.upstream.results import TARGETS

pytestmark = pytest.mark.upstream

SERVICE = {
    "requirements.txt": "lightgbm==4.7.0\nscikit-learn\nnumpy\npandas\ntokenizers\nfastapi\npyyaml",
    "service.py": """
        import asyncio, json
        import lightgbm, numpy, pandas, yaml
        from fastapi import FastAPI
        from sklearn.model_selection import train_test_split
        from tokenizers import Tokenizer

        chance = numpy.random.default_rng(0)
        words = {"good": 0, "bad": 1, "film": 2, "plot": 3}
        texts = [" ".join(chance.choice(list(words), 5)) for _ in range(600)]
        labels = [text.count("good") > text.count("bad") for text in texts]
        parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
        parts["model"] = {"type": "WordLevel", "vocab": words, "unk_token": "plot"}
        tokenizer = Tokenizer.from_str(json.dumps(parts)).compile()

        def counts(texts):
            rows = [numpy.bincount(tokenizer.encode(each).ids, minlength=4) for each in texts]
            return pandas.DataFrame(rows, columns=list("abcd"))

        seen, unseen, known, wanted = train_test_split(texts, labels, random_state=0)
        model = lightgbm.LGBMClassifier(**yaml.safe_load("{n_jobs: 2, verbose: -1}"))
        assert model.fit(counts(seen), known).score(counts(unseen), wanted) > 0.95

        app = FastAPI()

        @app.get("/predict")
        async def predict(text: str) -> dict[str, bool]:
            return {"likes": bool(model.predict(counts([text]))[0])}

        async def get(query):  # as a server calls it
            sent = []
            async def send(message): sent.append(message)
            request = {"type": "http", "method": "GET", "path": "/predict", "headers": []}
            await app(request | {"query_string": query}, None, send)
            return json.loads(sent[-1]["body"])

        assert asyncio.run(get(b"text=good+film+good+plot+film")) == {"likes": True}
        assert asyncio.run(get(b"text=bad+film+bad+plot+good")) == {"likes": False}
        print("served")
    """,
}
OPTIONS = ("-r", "requirements.txt", "--python", "3.11", "--format", "json")
CHECKED = [
    "numpy scipy pandas pyarrow onnxruntime faiss-cpu tokenizers duckdb opencv-python-headless "
    "polars pillow safetensors sentencepiece pydantic-core orjson h5py cryptography lxml grpcio "
    "protobuf tiktoken msgpack pyyaml regex",
    "jax numba",
    "gssapi psycopg2 pycairo python-ldap uwsgi",
    "torch",
]


@pytest.mark.parametrize("profile", TARGETS)
def test_a_wheelhouse_trains_and_serves(cli, tmp_path, profile):
    command = ("wheelhouse", *OPTIONS, "--profile", profile, "--test-command", "python service.py")
    result = cli(*command, cwd=write_tree(tmp_path, SERVICE), timeout=None)
    assert result.returncode == 0, result.stderr
    house = json.loads(result.stdout)
    assert "python service.py" in house["test"]
    assert {each["name"]: each["version"] for each in house["packages"]}["lightgbm"] == "4.7.0"


def test_a_bundle_trains_and_serves(cli, tmp_path):
    command = ("bundle", *OPTIONS, "--script", "service.py")
    result = cli(*command, cwd=write_tree(tmp_path, SERVICE), timeout=None)
    assert result.returncode == 0, result.stderr
    assert "served" in json.loads(result.stdout)["test"]["output"]


@pytest.mark.parametrize("names", CHECKED)
def test_each_check_computes_with_the_newest_release(cli, tmp_path, names):
    command = ("wheelhouse", *names.split(), "--profile", "manylinux_2_28", *OPTIONS[2:])
    result = cli(*command, cwd=tmp_path, timeout=None)
    assert result.returncode == 0, result.stderr
    assert computed(result) >= set(names.split())


def test_every_check_is_among_those():
    scripts = Path(__file__).parents[2].glob("recipes/checks/*.py")
    names = " ".join(CHECKED).split()
    assert [it.stem for it in scripts if not any(name.startswith(it.stem) for name in names)] == []


def test_an_old_onnxruntime_runs_a_model_or_is_refused(cli, tmp_path):
    command = ("wheelhouse", "onnxruntime==1.16.3", "--profile", "manylinux_2_17", *OPTIONS[2:])
    assert "onnxruntime" in computed(cli(*command, cwd=tmp_path, timeout=None))
    assert cli(*command, "numpy==2.2.6", cwd=tmp_path, timeout=None).returncode != 0


def computed(result):
    summary = json.loads(result.stdout)["test"]
    return set(re.search(r"Computed and verified: ([^.]*)", summary)[1].split(", "))
