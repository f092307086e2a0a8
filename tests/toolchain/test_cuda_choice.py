"""Which toolkit a plan takes, and what it refuses before anything is fetched."""

import shutil

import pytest

from buildkit import Context, InputError, UnavailableError, load_profile, plan_wheel
from buildkit.cuda.releases import known_releases
from tests.support.fatbins import toolkit
from tests.support.projects import C_PROJECT, CUDA_PROJECT, write_tree
from tests.support.wheels import write_profile


@pytest.fixture
def plan(tmp_path, events):
    project = write_tree(tmp_path / "project", CUDA_PROJECT)

    def make(settings="", source=project, extends="manylinux_2_17", **options):
        context = Context(tmp_path / "home", events.append, offline=True)
        profile = write_profile(tmp_path, settings, extends)
        return plan_wheel(source, profile, context=context, **options)

    return make


@pytest.mark.parametrize(
    ("settings", "options", "cuda", "gcc"),
    [
        ("", {"compute": "8.6"}, "12.9", "14"),
        ("", {"compute": "11.0"}, "13.2", "14"),
        ("", {"compute": "8.6", "cuda": "13"}, "13.2", "14"),
        ("", {"compute": "8.6", "cuda": "12.4"}, "12.4", "13"),
        ('[gpu]\ncompute = "V100"\ndriver = "535.54.03"', {}, "12.9", "14"),
        ('[gpu]\ndriver = "550"', {"compute": "8.6+PTX"}, "12.4", "13"),
        ('[compiler]\nversion = "15"', {"compute": "8.6"}, "13.2", "15"),
        ('[gpu]\ncuda = "13.0"', {"compute": "8.6"}, "13.0", "14"),
    ],
)
def test_the_toolkit_that_fits(plan, settings, options, cuda, gcc):
    made = plan(settings, **options)
    assert (made.cuda.release.version, made.compiler.version) == (cuda, gcc)


@pytest.mark.parametrize(
    ("settings", "options", "cause", "fix"),
    [
        ("", {"compute": "7.0", "cuda": "13"}, "cannot compile for 7.0", "--cuda 12.9."),
        ("", {"compute": "12.0", "cuda": "12.4"}, "cannot compile for 12.0", "--cuda 12.9."),
        ("", {"compute": "3.5"}, "cannot compile for 3.5", "--cuda PATH"),
        ("", {"compute": "8.6a"}, "cannot compile for 8.6a", "--compute none"),
        ("", {"compute": "5.0,11.0"}, "cannot compile for 11.0", "the old and the new apart"),
        ("", {"compute": "8.6", "cuda": "11.8"}, "cannot fetch CUDA 11.8", "12.0, 12.1"),
        ("", {"compute": "8.6", "cuda": "129"}, "cannot fetch CUDA 129", "12.0, 12.1"),
        ("", {"compute": "7.0", "cuda": "13.3"}, "cannot compile for 7.0", "--cuda 12.9."),
        ("", {"compute": "10.7"}, "cannot compile for 10.7", "--cuda VERSION"),
        ('[gpu]\ndriver = "595.45"', {"compute": "86", "cuda": "14"}, "newer than 595", "12.9."),
        ('[gpu]\ndriver = "595"', {"compute": "86+PTX", "cuda": "13.3"}, "newer than 595", "12.9."),
        ("", {"cuda": "12"}, "no GPU to compile for", "--compute 8.6"),
        ('[gpu]\ndriver = "535"', {"compute": "86", "cuda": "13"}, "driver 580", "--cuda 12.9."),
        ('[gpu]\ndriver = "470.1"', {"compute": "86"}, "has 470.1", "driver 525 on the target"),
        ('[compiler]\nversion = "14"', {"compute": "86", "cuda": "12.0"}, "up to 12", "12.9."),
        ('[compiler]\nversion = "15"', {"compute": "70"}, "not gcc 15", "gcc 14 under [compiler]"),
        ("", {"source": "xgboost", "compute": "86", "cuda": "12.4"}, "needs 12.9", "--cuda 12.9."),
        ("", {"source": "lightgbm", "compute": "86"}, "no build for CUDA", "Leave out --compute"),
        ("", {"extends": "musllinux_1_2", "compute": "86"}, "for glibc on x86_64", "cuda12"),
    ],
)
def test_refusals_name_what_would_work(plan, tmp_path, settings, options, cause, fix):
    with pytest.raises(InputError) as refusal:
        plan(settings, **options)
    assert cause in refusal.value.cause
    assert fix in refusal.value.cure
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize(
    ("settings", "compute", "cuda", "version", "gcc", "doubts_the_driver"),
    [
        ('[gpu]\ndriver = "580.65"', "8.6", "13.3", "13.3", "14", False),
        ('[compiler]\nversion = "16"', "10.7", "13.5.1", "13.5", "16", False),
        ('[gpu]\ndriver = "610"', "8.6+PTX", "13.10", "13.10", "14", True),
        ("", "12.0f", "14", "14.0", "14", True),
    ],
)
def test_a_release_newer_than_the_table_is_taken_with_a_warning(
    plan, events, settings, compute, cuda, version, gcc, doubts_the_driver
):
    made = plan(settings, compute=compute, cuda=cuda)
    assert (made.cuda.release.version, made.compiler.version) == (version, gcc)
    [warning] = [each.message for each in events if each.kind == "warning"]
    assert f"CUDA {version} is newer than 13.2" in warning
    assert ("a driver newer than 595" in warning) == doubts_the_driver


def test_a_probed_profile_with_gpus_still_builds_what_has_no_use_for_them(plan, tmp_path):
    probed = '[gpu]\ncompute = ["8.6"]\ndriver = "550.54"'
    assert plan(probed, "lightgbm").cuda is None
    assert plan(probed, write_tree(tmp_path / "c", C_PROJECT)).cuda is None
    assert plan(probed, "xgboost").defines["USE_CUDA"] == "ON"
    assert "USE_CUDA" not in plan(probed, "xgboost", compute="none").defines


def test_a_probed_gpu_that_no_toolkit_supports_stops_what_would_use_it(plan, tmp_path):
    def sdist(name, files):
        write_tree(tmp_path / name, C_PROJECT | files)
        return shutil.make_archive(tmp_path / f"{name}-1.0", "gztar", tmp_path, name)

    probed = '[gpu]\ncompute = ["3.7"]'
    for source in ("xgboost", sdist("kernels", {"src/a.cu": ""}), tmp_path / "kernels"):
        with pytest.raises(InputError, match="--compute none"):
            plan(probed, source)
        assert plan(probed, source, compute="none").cuda is None
    assert plan(probed, sdist("plain", {})).cuda is None


@pytest.mark.parametrize("gpu", ["8.6", "3.7"])
def test_a_lock_file_that_pins_the_cpu_build_of_a_probed_machine_holds(plan, tmp_path, gpu):
    entry = 'name = "xgboost"\nprofile = "target"\npython = "3.11"\ninputs = []'
    lock = write_tree(tmp_path, {"lock": f"[[builds]]\n{entry}"}) / "lock"
    made = plan(f'[gpu]\ncompute = ["{gpu}"]', "xgboost", python="3.11", lock=lock)
    assert (made.cuda, made.variant, made.profile.gpu.compute) == (None, [], (gpu,))


def test_the_shipped_profiles_name_their_toolkits():
    for name, version in (("cuda12", "12.9"), ("cuda13", "13.2")):
        assert plan_wheel("xgboost", name, compute="8.6").cuda.release.version == version
    assert load_profile("cuda12", compute="none").gpu.cuda is None


def test_a_folder_without_nvcc(plan, tmp_path):
    with pytest.raises(UnavailableError, match="There is no nvcc"):
        plan(compute="8.6", cuda=tmp_path)


@pytest.mark.toolchain
def test_an_installed_toolkit_describes_itself_as_the_table_does(plan):
    installed = toolkit("12.9")
    made = plan(compute="8.6", cuda=installed.root).cuda
    assert made.nvcc == installed.nvcc
    assert made.release in known_releases()
