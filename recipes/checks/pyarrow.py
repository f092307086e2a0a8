"""Run a kernel, and send a table through Arrow's stream format."""

import pyarrow as pa
import pyarrow.compute as pc

table = pa.table({"value": [1, 2, None, 4]})
assert pc.sum(table["value"]).as_py() == 7
sink = pa.BufferOutputStream()
with pa.ipc.new_stream(sink, table.schema) as writer:
    writer.write_table(table)
assert pa.ipc.open_stream(sink.getvalue()).read_all()["value"].to_pylist() == [1, 2, None, 4]
