"""Parse a CSV file, and run a lazy query on it."""

import polars as pl

frame = pl.read_csv(b"key,value\na,1\nb,2\na,4\n")
query = frame.lazy().filter(pl.col("key") == "a").select(pl.col("value").sum())
assert query.collect().rows() == [(5,)]
