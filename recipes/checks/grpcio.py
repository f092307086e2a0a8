"""Call a server in this process, over a Unix socket."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import grpc

methods = {"Reverse": grpc.unary_unary_rpc_method_handler(lambda request, _: request[::-1])}
with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
    server = grpc.server(pool, [grpc.method_handlers_generic_handler("Check", methods)])
    address = f"unix:{folder}/s"
    if len(address) > 100:
        raise NotImplementedError("the temporary folder's path is too long for a socket")
    server.add_insecure_port(address)
    server.start()
    try:
        with grpc.insecure_channel(address) as channel:
            assert channel.unary_unary("/Check/Reverse")(b"abc", timeout=120) == b"cba"
    finally:
        server.stop(None).wait()
