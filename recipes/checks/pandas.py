"""Parse a CSV file, group it and join it."""

import io

import pandas as pd

frame = pd.read_csv(io.StringIO("key,value\na,1\nb,2\na,4\n"))
assert frame.groupby("key")["value"].sum().to_dict() == {"a": 5, "b": 2}
assert len(frame.merge(frame, on="key")) == 5
