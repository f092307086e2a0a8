import json

import pytest

from buildkit import Context, InputError, UnavailableError, list_recipes, load_recipe, plan_wheel
from tests.support.projects import C_PROJECT, PYPROJECT, write_tree


def profile_file(folder, text):
    return write_tree(folder, {"p.toml": f'extends = "manylinux_2_17"\n{text}'}) / "p.toml"


@pytest.mark.parametrize(
    ("source", "python", "version"),
    [
        ("xgboost", "3.11", "3.2.0"),
        ("xgboost", "3.12", "3.4.1"),
        ("XGBoost==3.2", "3.12", "3.2.0"),
        ("catboost", "3.11", "1.2.10"),
        ("catboost==1.2.8", "3.11", "1.2.8"),
        ("lightgbm", "3.11.7", "4.7.0"),
    ],
)
def test_the_newest_release_that_supports_the_python(source, python, version):
    plan = plan_wheel(source, python=python).to_json()
    assert plan["version"] == version
    assert len(plan["sha256"]) == 64


def test_an_unknown_release_is_tried_like_the_one_before_it(context, events):
    plan = plan_wheel("catboost==1.2.9", "occlum", context=context)
    assert plan.to_json()["sha256"] is None
    assert plan.recipe.needs.python == load_recipe("catboost").versions["1.2.8"].needs.python
    assert [event.kind for event in events] == ["warning"]


def test_patches_follow_what_the_profile_lacks_not_its_name(tmp_path):
    def patches(profile):
        return plan_wheel("catboost", profile).to_json()["patches"]

    assert patches("occlum") == ["memory-without-statm.patch", "usage-without-getrusage.patch"]
    assert patches("manylinux_2_17") == []
    assert patches(profile_file(tmp_path, "limits.proc = []")) == ["memory-without-statm.patch"]


def test_the_recipe_picks_its_compiler():
    assert plan_wheel("catboost").compiler.family == "clang"
    assert plan_wheel("xgboost", tuning=False).compiler.family == "gcc"


@pytest.mark.parametrize(
    ("source", "settings", "expected"),
    [
        ("xgbost", "", "Did you mean 'xgboost'"),
        ("xgboost==3.4.1", "python.version = '3.11'", "needs Python >=3.12"),
        ("xgboost", "python.version = '3.9'", "3.2.0 needs >=3.10"),
        ("xgboost==new", "", "not a version"),
        ("missing/folder", "", "does not exist"),
        ("", "", "empty"),
        ("catboost", "compiler.family = 'gcc'", "at least clang 19"),
        ("catboost", "compiler = { family = 'clang', version = 16 }", "at least clang 19"),
        ("catboost", "compiler = { cc = 'gcc', cxx = 'g++' }", "at least clang 19"),
        ("catboost", "cpu = 'x86-64'", "level x86-64-v2"),
        ("xgboost", "libc.sysroot = 'gone'", "gone does not exist"),
        ("xgboost", "libc.sysroot = '.'", "no libc.so.6"),
        ("xgboost", "libc.version = '2.12'", "as old as glibc 2.12"),
        ("xgboost", "libc.kind = 'musl'", "musl 2.17, which does not exist"),
    ],
)
def test_refused_before_any_download(tmp_path, source, settings, expected):
    context = Context(home=tmp_path / "home")
    with pytest.raises(InputError, match=expected):
        plan_wheel(source, profile_file(tmp_path, settings), context=context)
    assert not context.home.exists()


def test_a_missing_compiler(tmp_path):
    with pytest.raises(UnavailableError, match="no-such-cc"):
        plan_wheel("xgboost", profile_file(tmp_path, "compiler = {cc='no-such-cc', cxx='g++'}"))


def test_paths_that_a_build_cannot_take_are_refused_at_once(tmp_path):
    spaced = Context(home=tmp_path / "mon café")
    assert plan_wheel("xgboost", context=spaced)
    with pytest.raises(InputError, match="without spaces"):
        plan_wheel("catboost", context=spaced)
    with pytest.raises(InputError, match="';'"):
        plan_wheel("xgboost", context=Context(home=tmp_path / "a;b"))


def test_an_unpacked_sdist_gets_its_recipe(tmp_path):
    write_tree(tmp_path, C_PROJECT | {"PKG-INFO": "Name: lightgbm\nVersion: 4.7.0\n"})
    plan = plan_wheel(tmp_path)
    assert (plan.recipe.cmake.openmp_option, plan.source.local) == ("USE_OPENMP", tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('build-system = "x"', "pyproject.toml:1: 'build-system' must be a table"),
        ("[[project]]", "'project' must be a table"),
        ('build-system.requires = "x"', "must be a list"),
        (PYPROJECT + 'requires-python = ">=4"', "needs Python >=4"),
    ],
)
def test_a_project_that_cannot_be_built(tmp_path, text, expected):
    with pytest.raises(InputError, match=expected):
        plan_wheel(write_tree(tmp_path, C_PROJECT | {"pyproject.toml": text}))


def test_a_folder_that_is_no_project(tmp_path):
    with pytest.raises(InputError, match="does not hold pyproject"):
        plan_wheel(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('name = "a"\n[cmake]\ntarget = ["a"]', "recipe.toml:3: unknown key 'cmake.target'"),
        ('name = "a"\n[versions."1.0"]\nsha256 = "ab"', "recipe.toml:3: .* 64 hexadecimal"),
        ('name = "a"\n[[patches]]\nfile = "recipe.toml"\n[[patches]]\nfile = "b"', "toml:5: "),
        ('name = "../a"', "recipe.toml:1: bad value for 'name'"),
        ("format = 1", "'name' is missing"),
    ],
)
def test_bad_recipes(tmp_path, text, expected):
    with pytest.raises(InputError, match=expected):
        load_recipe(write_tree(tmp_path, {"recipe.toml": text}))


def test_every_built_in_recipe_has_a_smoke_test_and_pinned_releases():
    recipes = list_recipes()
    assert {recipe.name for recipe in recipes} >= {"catboost", "lightgbm", "xgboost"}
    assert all(recipe.smoke_test and recipe.versions for recipe in recipes)


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, tmp_path):
    arguments = ["wheel", "catboost", "--profile", "occlum", "--dry-run", "-D", "A:STRING=b=c"]
    options = {"cwd": tmp_path, "env": {"BUILDKIT_HOME": tmp_path / "home"}}
    assert "memory-without-statm.patch" in cli(*arguments, **options).stdout
    pythons = ["--python", "3.11", "--python", "3.12"]
    plans = json.loads(cli(*arguments, *pythons, "--format", "json", **options).stdout)["plans"]
    assert [(plan["python"], plan["defines"]["A"]) for plan in plans] == [
        ("3.11", "****"),
        ("3.12", "****"),
    ]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("option", [["-j", "0"], ["-D", "A"], ["-D", "=1"], ["--python", "2.7"]])
def test_bad_options(cli, option):
    result = cli("wheel", "xgboost", "--dry-run", *option)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("error: ")


def lock_file(folder, *builds):
    """Each build is its name in the lock, and the release of the source that it pins."""
    entries = (
        f'[[builds]]\nname = "{name}"\nprofile = "manylinux_2_17"\npython = "3.11"\ninputs = ['
        f'{{kind = "source", group = "{name.split()[0]}", name = "{name.split()[0]}", '
        f'version = "{version}", digest = "0"}}]\n'
        for name, version in builds
    )
    return write_tree(folder, {"buildkit.lock": "".join(entries)}) / "buildkit.lock"


def test_a_locked_build_is_planned_once(tmp_path):
    hook = f"def check(plan, source):\n    print('x', file=open('{tmp_path}/calls', 'a'))\n"
    files = {"recipe.toml": 'name = "tiny"\nhooks = "hooks.py"', "hooks.py": hook}
    folder = write_tree(tmp_path / "tiny", C_PROJECT | files)
    plan_wheel(folder, "manylinux_2_17", tree=folder, lock=lock_file(tmp_path, ("tiny", "")))
    assert (tmp_path / "calls").read_text() == "x\n"


@pytest.mark.parametrize(
    ("options", "version"),
    [({}, "1.0"), ({"as_library": True}, "2.0"), ({"compute": "8.6"}, "3.0")],
)
def test_each_variant_takes_the_release_that_the_lock_has_for_it(tmp_path, options, version):
    lock = lock_file(tmp_path, ("tiny", "1.0"), ("tiny library", "2.0"), ("tiny 8.6", "3.0"))
    plan = plan_wheel("tiny", "manylinux_2_17", lock=lock, **options).to_json()
    assert (plan["version"], plan["python"]) == (version, "3.11")


@pytest.mark.parametrize(
    ("file", "line", "uses_cuda"),
    [
        ("CMakeLists.txt", "find_package(CUDAToolkit REQUIRED)", True),
        ("cmake/gpu.cmake", "  FIND_PACKAGE( CUDA 11 )", True),
        ("CMakeLists.txt", "project(tiny LANGUAGES C CUDA)", True),
        ("meson.build", "cuda = dependency('cuda', modules: ['cublas'])", True),
        ("setup.py", "home = os.environ['CUDA_HOME']", True),
        ("CMakeLists.txt", "# find_package(CUDAToolkit)", False),
        ("CMakeLists.txt", "find_package(Threads)", False),
    ],
)
def test_a_folder_that_looks_for_cuda_is_built_for_a_probed_gpu(tmp_path, file, line, uses_cuda):
    project = write_tree(tmp_path / "tiny", C_PROJECT | {file: line})
    plan = plan_wheel(project, profile_file(tmp_path, 'gpu.compute = ["8.6"]')).to_json()
    assert plan["compute"] == (["8.6"] if uses_cuda else [])


@pytest.mark.parametrize("place", ["mine", "mine/x", "mine/x/recipe.toml"])
def test_a_users_recipe_is_found_by_name_before_the_built_in_one(tmp_path, place):
    recipe = f'name = "XGBoost"\nversions."9.0".sha256 = "{"0" * 64}"'
    write_tree(tmp_path, {"mine/x/recipe.toml": recipe})
    plan = plan_wheel("xgboost", context=Context(recipes=[tmp_path / place]))
    assert plan.to_json()["version"] == "9.0"


def test_a_place_without_recipes_and_two_of_one_name_are_refused(tmp_path):
    with pytest.raises(InputError, match="There is no recipe at"):
        plan_wheel("xgboost", context=Context(recipes=[tmp_path]))
    write_tree(tmp_path, dict.fromkeys(("a/recipe.toml", "b/recipe.toml"), 'name = "tiny"'))
    with pytest.raises(InputError, match="are recipes for tiny"):
        plan_wheel("xgboost", context=Context(recipes=[tmp_path]))
