"""A set gets the release or the variant whose CUDA the target can run."""

import pytest

from buildkit import UnavailableError
from tests.index.conftest import extra
from tests.support.indexes import wheel

__all__ = ["extra"]


@pytest.fixture(autouse=True)
def projects(index):
    """Like torch: the newest releases are for CUDA 13, and a companion is tied to each."""
    wheel(index.folder, "nvidia-cudnn-cu12", "9")
    wheel(index.folder, "cuda-toolkit", "13.0.2")
    wheel(index.folder, "torch", "1", "nvidia-cudnn-cu12==9")
    for version in "2345":
        wheel(index.folder, "torch", version, "cuda-toolkit==13.0.2")
    for version in "12345":
        wheel(index.folder, "vision", version, f"torch=={version}")


@pytest.fixture
def chosen(make, tmp_path):
    """The plan's versions by name, for a machine that has this driver."""

    def run(*requirements, driver=None, dry_run=True, **options):
        table = f'[gpu]\ndriver = "{driver}"' if driver else ""
        (profile := tmp_path / "node.toml").write_text(
            f'format = 1\nextends = "manylinux_2_17"\n{table}'
        )
        run.house = make(*requirements, dry_run=dry_run, **{"profile": profile} | options)
        return {each.name: each.version for each in run.house.packages}

    return run


def notes(events):
    return "\n".join(each.message for each in events if each.kind == "note")


@pytest.mark.parametrize(
    ("options", "version", "why"),
    [
        ({"compute": "A100", "driver": "535.104"}, "1", "needs driver 580 or later"),
        ({"driver": "535"}, "1", "has 535"),
        ({"compute": "V100", "driver": "580"}, "1", "has dropped capability 7.0"),
        ({"compute": "A100"}, "1", "states no gpu.driver"),
        ({"profile": "cuda12"}, "1", "states no gpu.driver"),
        ({"compute": "A100", "driver": "580.65"}, "5", None),
        ({"compute": "A100", "profile": "cuda13"}, "5", None),
        ({}, "5", None),
    ],
)
def test_the_release_suits_the_gpu_and_the_driver(chosen, options, version, why):
    versions = chosen("vision", **options)
    assert versions["torch"] == versions["vision"] == version
    (torch,) = (each for each in chosen.house.packages if each.name == "torch")
    assert why in torch.passed_over.reason if why else not torch.passed_over


def test_a_pin_is_refused_only_where_it_cannot_run(chosen, events):
    with pytest.raises(UnavailableError, match=r"torch 5: it is for CUDA 13.*has 535"):
        chosen("vision==5", compute="A100", driver="535")
    assert chosen("torch==5", compute="A100", driver="535", take=["torch"])["torch"] == "5"
    assert chosen("vision==5", compute="A100")["torch"] == "5"
    assert "torch 5: it is for CUDA 13, which needs driver 580" in notes(events)


def test_a_guess_at_the_driver_moves_no_earlier_release(chosen):
    assert chosen("torch", dry_run=False)["torch"] == "5"
    assert chosen("torch", compute="A100")["torch"] == "5"
    assert chosen("torch", compute="V100")["torch"] == "1"


def test_a_plugin_behind_an_extra(chosen, index):
    for cuda in ("12", "13"):
        wheel(index.folder, f"lax-cuda{cuda}-plugin", "1")
    wheel(index.folder, "lax", "1", "lax-cuda12-plugin ; extra == 'cuda'")
    newest = ("lax-cuda13-plugin ; extra == 'cuda'", "lax-cuda13-plugin ; extra == 'cuda13'")
    wheel(index.folder, "lax", "2", *newest)
    assert chosen("lax", driver="535") == {"lax": "2"}
    assert chosen("lax[cuda]", driver="535") == {"lax": "1", "lax-cuda12-plugin": "1"}
    for requirement in ("lax[cuda13]", "lax-cuda13-plugin"):
        with pytest.raises(UnavailableError, match="CUDA 13"):
            chosen(requirement, driver="535")


def test_variants_by_local_version(chosen, extra):
    for local in ("cpu", "cu126", "cu130", "rocm6.4", "xpu"):
        wheel(extra.folder, "torch", f"5+{local}")
    assert chosen("torch", compute="A100", driver="535") == {"torch": "5+cu126"}
    assert chosen("torch", compute="A100", driver="580") == {"torch": "5+cu130"}
    assert chosen("torch", compute="none", driver="535") == {"torch": "5+cpu"}


def test_the_variant_for_the_cpu_beats_a_newer_release(chosen, extra):
    wheel(extra.folder, "torch", "4+cpu")
    wheel(extra.folder, "vision", "4+cpu", "torch==4")
    assert chosen("vision", dry_run=False, profile="rhel8")["vision"] == "5"
    versions = chosen("vision", compute="none", dry_run=False, profile="rhel8")
    assert versions == {"torch": "4+cpu", "vision": "4+cpu"}
    assert "torch==4+cpu" in (chosen.house.folder / "requirements.txt").read_text()


def test_without_that_index_the_plan_says_how_to_get_it(chosen, events):
    assert chosen("vision", compute="none")["torch"] == "5"
    assert "--extra-index-url" in notes(events)
    assert "cuda-toolkit" not in notes(events)
