"""Today's published wheels, backported to an older glibc and run there."""

import json

import pytest

from tests.support.projects import write_tree

pytestmark = pytest.mark.upstream

RELEASES = {
    "numpy": "2.4.6",
    "scipy": "1.17.1",
    "pyarrow": "27.0.0",
    "onnxruntime": "1.32.0",
    "faiss-cpu": "1.16.1",
    "xgboost-cpu": "3.2.0",
}
# Without arguments it runs itself with each order of imports, and compares what they print.
ORDERS = """
    import importlib, os, subprocess, sys

    if not sys.argv[1:]:
        names = ["numpy", "scipy.special", "pyarrow", "onnxruntime", "faiss", "xgboost"]
        orders = [names[n:] + names[:n] for n in range(len(names))] + [names[::-1]]
        orders += [["kiwisolver", *names], ["GLOBAL", "kiwisolver", *names[::-1]]]
        printed = {subprocess.check_output([sys.executable, __file__, *it]) for it in orders}
        sys.exit(len(printed) != 1)
    for name in sys.argv[1:]:
        if name == "GLOBAL":
            sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
        else:
            importlib.import_module(name)
            sys.setdlopenflags(os.RTLD_NOW)

    import faiss, numpy, onnxruntime, onnxruntime.datasets, pyarrow, scipy.special, xgboost

    assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.17"
    assert numpy.signbit(numpy.arctanh(complex(-0.0, -1)).real)
    x = numpy.random.default_rng(0).normal(size=(3, 4, 5)).astype("f")
    session = onnxruntime.InferenceSession(onnxruntime.datasets.get_example("sigmoid.onnx"))
    assert numpy.allclose(session.run(None, {"x": x})[0], scipy.special.expit(x), atol=1e-6)
    rows, index = x.reshape(12, 5), faiss.IndexFlatL2(5)
    index.add(rows)
    assert index.search(rows, 1)[1].ravel().tolist() == list(range(12))
    data = xgboost.DMatrix(rows, labels := rows[:, 0] > 0)
    predicted = xgboost.train({"nthread": 2}, data, 20).predict(data)
    assert pyarrow.array(predicted > 0.5).to_pylist() == labels.tolist()
    for throws in (lambda: faiss.read_index("absent"), lambda: onnxruntime.InferenceSession(b"x")):
        try:
            throws()
        except Exception as error:
            print(type(error))
        else:
            sys.exit("no C++ exception")
    with open("/proc/self/maps") as maps:
        (runtime,) = {line.split()[-1] for line in maps if "libstdc++" in line}
    print(runtime, predicted)
"""
TRAIN = """
    import torch

    torch.manual_seed(0)
    x = torch.randn(256, 8)
    y = (x[:, :1] * x[:, 1:2]).tanh()
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.GELU(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.step()
    print(torch.__version__, "loss", loss.item())
    assert loss < 0.01
"""


@pytest.fixture
def gather(cli, tmp_path):
    """Each package of a set for glibc 2.17, by its name, once the script has passed there."""

    def run(script, *arguments):
        options = ("--profile", "manylinux_2_17", "--python", "3.11", "--format", "json")
        options += ("--test-command", "python job.py", "-o", tmp_path / "wheels")
        project = write_tree(tmp_path / "project", {"job.py": script})
        result = cli("wheelhouse", *arguments, *options, cwd=project, timeout=None)
        assert result.returncode == 0, result.stderr
        packages = json.loads(result.stdout)["packages"]
        assert [each["name"] for each in packages if each["action"] == "build"] == []
        return {each["name"]: each for each in packages}

    return run


def test_six_packages_compute_in_one_process_in_any_order(gather):
    packages = gather(ORDERS, "kiwisolver==1.4.7", *map("==".join, RELEASES.items()))
    assert {packages[name]["action"] for name in RELEASES} == {"backport"}
    assert packages["kiwisolver"]["action"] == "take"  # C++ that was not touched


def test_the_newest_torch_trains(gather):
    torch = gather(TRAIN, "torch", "numpy")["torch"]
    assert (torch["action"], torch["passed_over"]) == ("backport", None)
