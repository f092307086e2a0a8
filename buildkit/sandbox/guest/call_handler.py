"""Call a function's handler as AWS Lambda's Python runtime does. This runs in the sandbox.

Its arguments are MODULE.FUNCTION, the seconds allowed, and the most bytes of a response. It reads
event.json in the working folder, and leaves the file `returned` there if all went well.
"""

import decimal
import importlib
import json
import os
import site
import sys
import time
from pathlib import Path
from types import SimpleNamespace


def encode_decimal(value: object) -> float:
    if isinstance(value, decimal.Decimal):
        return float(value)
    raise TypeError(f"Lambda cannot return a {type(value).__name__}, since it is not JSON")


def main(handler: str, seconds: str, most_bytes: str) -> None:
    deadline, work = time.monotonic() + float(seconds), Path.cwd()
    context = SimpleNamespace(
        function_name="test",
        function_version="$LATEST",
        invoked_function_arn="arn:aws:lambda:us-east-1:000000000000:function:test",
        memory_limit_in_mb="128",
        aws_request_id="00000000-0000-0000-0000-000000000000",
        log_group_name="/aws/lambda/test",
        log_stream_name="test",
        identity=None,
        client_context=None,
        get_remaining_time_in_millis=lambda: int((deadline - time.monotonic()) * 1000),
    )
    os.environ.update(_HANDLER=handler, AWS_LAMBDA_FUNCTION_NAME=context.function_name)
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION"):
        os.environ.setdefault(name, "us-east-1")
    site.setquit()  # Python was started without `site`, to hide the installed packages
    sys.path[0] = os.environ["LAMBDA_TASK_ROOT"]
    os.chdir(sys.path[0])
    module, _, name = handler.rpartition(".")
    function = getattr(importlib.import_module(module.replace("/", ".")), name)
    response = function(json.loads((work / "event.json").read_bytes()), context)
    if not isinstance(response, bytes):
        response = json.dumps(response, default=encode_decimal, ensure_ascii=False).encode()
    if len(response) > int(most_bytes):
        sys.exit(f"The response has {len(response)} bytes, and Lambda allows {most_bytes}.")
    sys.stdout.write(response[:2000].decode(errors="replace") + "\n")
    (work / "returned").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
