"""Run a query that groups."""

import duckdb

connection = duckdb.connect(":memory:")
query = "SELECT i % 2 AS k, sum(i) FROM range(1000) AS t(i) GROUP BY k ORDER BY k"
assert connection.execute(query).fetchall() == [(0, 249500), (1, 250000)]
connection.close()
