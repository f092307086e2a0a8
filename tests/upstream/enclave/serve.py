"""A service that trains a model as it starts, and then predicts with it."""

import sys

import numpy as np
import uvicorn
import xgboost
from fastapi import FastAPI

features = np.random.RandomState(0).uniform(-1, 1, (2000, 2))
rows = xgboost.DMatrix(features, features[:, 0] > features[:, 1])
model = xgboost.train({"objective": "binary:logistic"}, rows, 20)
app = FastAPI()


@app.get("/predict")
def predict(a: float, b: float):
    return {"probability": float(model.inplace_predict(np.array([[a, b]]))[0])}


uvicorn.run(app, host="localhost", port=int(sys.argv[1]))
