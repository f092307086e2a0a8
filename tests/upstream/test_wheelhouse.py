"""A model's service, from its requirements file to a prediction on each target."""

import json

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
