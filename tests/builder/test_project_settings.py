"""[tool.buildkit] and [tool.cibuildwheel] in a project's pyproject.toml."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from buildkit import InputError, plan_wheel
from buildkit.cli.app import app
from buildkit.sandbox.commands import Command, Step
from tests.support.projects import PYPROJECT, write_tree


@pytest.fixture
def project(tmp_path):
    def write(text):
        write_tree(tmp_path / "tiny", {"pyproject.toml": PYPROJECT + text, "CMakeLists.txt": ""})
        return tmp_path / "tiny"

    return write


@pytest.fixture
def plan(project, context, tmp_path):
    def make(text, profile="manylinux_2_17", *, downloaded=False, **options):
        source = project(text)
        if downloaded:
            source = shutil.make_archive(tmp_path / "tiny-1.0", "gztar", tmp_path, "tiny")
        return plan_wheel(source, profile, context=context, **{"python": "3.12"} | options)

    return make


@pytest.fixture
def said(events):
    return lambda: "\n".join(each.message for each in events)


def dry_run(*arguments):
    command = ["wheel", *map(str, arguments), "--dry-run", "--format", "json"]
    return json.loads(CliRunner().invoke(app, command, catch_exceptions=False).stdout)["plans"]


def test_the_options(project):
    options = ("-Ca=1", "--config-settings", "b=2", "-Ca=x=y", "--env", "MY_TOKEN=t", "--env=B=")
    (plan,) = dry_run(project(""), *options, "--test-command", "python -c 'print(1)'")
    assert plan["config_settings"] == {"a": ["1", "****"], "b": "2"}
    assert plan["environment"] == {"MY_TOKEN": "****", "B": ""}
    assert plan["test_command"] == "python -c 'print(1)'"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-C", "a"], "-C a has no value"),
        (["-C", "=a"], "has no name"),
        (["--env", "A B=1"], "not the name of a variable"),
        (["--test-command", "python 'a"], "no closing quotation"),
        (["--test-command", " "], "is empty"),
        (["--test-command", "python a.py && python b.py"], "there is no shell"),
        (["--test-command", "pytest", "--no-test"], "contradict"),
        (["--python", "3.12t"], "no free-threaded build"),
    ],
)
def test_a_bad_option_is_refused_before_the_build(project, options, message):
    with pytest.raises(InputError, match=message):
        dry_run(project(""), *options)


def test_a_test_command_wins_over_the_tables_no_test(project):
    folder = project("[tool.buildkit]\nno-test = true")
    assert [dry_run(folder, *it)[0]["test"] for it in ([], ["--test-command=a"])] == [False, True]


def test_the_table_gives_what_the_command_line_does_not(project):
    folder = project("""
        [tool.buildkit]
        profile = ["musllinux_1_2", "own.toml"]
        python = "3.13"
        Jobs = 3
        no_tuning = true
        env = ["A=1", "B=2"]
        define = { ANSWER = 7 }
        config-settings = { cmake.verbose = true, args = ["a", "b"] }
        test-command = "python -V"
    """)
    (folder / "own.toml").write_text('extends = "manylinux_2_17"')
    first, second = dry_run(folder)
    assert (first["profile"], second["profile"]) == ("musllinux_1_2", "own")
    assert (first["python"], first["jobs"], first["defines"]) == ("3.13", 3, {"ANSWER": "7"})
    assert first["config_settings"] == {"cmake.verbose": "true", "args": ["****", "****"]}
    (plan,) = dry_run(folder, "--profile=host", "--env=B=3", "--test-command=pytest", "-j1")
    assert (plan["profile"], plan["jobs"], plan["test_command"]) == ("host", 1, "pytest")
    assert plan["environment"] == {"A": "1", "B": "3"}


@pytest.mark.parametrize(("options", "place"), [([], "tiny/wheels"), (["-o", "dist"], "dist")])
def test_the_output_starts_at_the_project_unless_given(project, monkeypatch, options, place):
    folder, seen = project('[tool.buildkit]\noutput = "wheels"'), []
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr("buildkit.cli.commands.build.run_builds", lambda *it: seen.append(it[2]))
    CliRunner().invoke(app, ["wheel", "tiny", *options], catch_exceptions=False)
    assert list(map(str, seen)) == [place]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('test-comand = "x"', r"pyproject.toml:\d+: unknown key.*\nDid you mean 'test-command'"),
        ('test-requires = ["x"]', "Did you mean 'with'"),
        ("python = 3.10", "must be a string in quotes, or a list"),
        ('no-test = "yes"', "true or false"),
        ('env = ["A"]', "a table, or a list of KEY=VALUE"),
        ("no-test = true\nno_test = true", "repeated key"),
    ],
)
def test_a_mistake_in_the_table_is_an_error(plan, said, line, message):
    with pytest.raises(InputError, match=message):
        plan(f"[tool.buildkit]\n{line}")
    plan(f"[tool.buildkit]\n{line}", downloaded=True)  # which its user could not correct
    assert "It is ignored." in said()


def test_a_downloaded_project_says_only_how_it_is_built_and_tested(plan, said):
    barred = {
        "output": '"/elsewhere"',
        "compiler-cache": '"http://127.0.0.1"',
        "library-dir": '["/"]',
        "provided": '["libz.so.1"]',
        "no-test": "true",
    }
    lines = "\n".join(f"{key} = {value}" for key, value in barred.items())
    made = plan(
        f"""[tool.buildkit]\n{lines}
        env = {{ A = "1", PIP_INDEX_URL = "x", https_proxy = "x", CCACHE_REMOTE_STORAGE = "x" }}
        with = ["six", "other @ https://example.org/other.whl", "../local.whl", "here.whl"]
        test-command = "python -V"
        """,
        downloaded=True,
    )
    assert (made.environment, made.requirements) == ({"A": "1"}, ("six",))
    assert (str(made.test_command), made.test) == ("python -V", True)
    assert (made.library_dirs, made.provided, made.settings.compiler_cache) == ((), (), None)
    assert all(f"sets '{key}', which is ignored" in said() for key in (*barred, "PIP_INDEX_URL"))


CIBUILDWHEEL = """
    [project.optional-dependencies]
    Test = ["hypothesis"]
    [dependency-groups]
    base = ["six"]
    test = ["attrs", { include-group = "base" }, { include-group = "test" }]
    [tool.cibuildwheel]
    skip = "pp*"
    test-requires = "pytest 'numpy >= 2'"
    test-extras = "test"
    test-groups = ["test"]
    test-command = "pytest {package}/tests"
    test-skip = "*_{aarch64,s390x}"
    config-settings = "a=1 a='2 3'"
    environment = { LOST = "1" }
    [tool.cibuildwheel.macos]
    test-command = "false"
    [tool.cibuildwheel.linux]
    environment = 'A=1 CFLAGS="$CFLAGS -DA=${A}" PATH=/opt/bin N=$(nproc --all) CC=gcc-9'
    [[tool.cibuildwheel.overrides]]
    select = "cp31{2,3}-musllinux* *-win*"
    inherit.test-command = "prepend"
    inherit.environment = "append"
    test-command = ["python -V"]
    environment = { A = "musl" }
    test-requires = []
"""


def test_cibuildwheels_settings_for_this_target(plan, said):
    made = plan(CIBUILDWHEEL)
    assert made.config_settings == {"a": ["1", "2 3"]}
    assert made.environment == {"A": "1", "CFLAGS": "-DA=1"}
    assert made.requirements == ("pytest", "numpy >= 2", "hypothesis", "attrs", "six")
    assert made.test_command == Command((Step(("pytest", "{project}/tests"), made.environment),))
    assert "Not used: environment.CC, environment.N, environment.PATH, skip." in said()

    on_musl = plan(CIBUILDWHEEL, "musllinux_1_2")
    assert (on_musl.environment["A"], on_musl.requirements[0]) == ("musl", "hypothesis")
    assert [step.words[0] for step in on_musl.test_command.steps] == ["python", "pytest"]
    assert plan(CIBUILDWHEEL, "musllinux_1_2", python="3.13t").environment["A"] == "1"
    assert plan(CIBUILDWHEEL, "manylinux_2_28-aarch64").test_command is None


def test_tool_buildkit_wins_over_cibuildwheel(plan, said):
    made = plan(f'{CIBUILDWHEEL}[tool.buildkit]\nenv = ["B=1"]', test_command="pytest -x")
    assert (made.environment, str(made.test_command)) == ({"B": "1"}, "pytest -x")
    assert "pytest" in made.requirements
    assert "Not used: environment, skip, test-command, test-skip." in said()


def test_what_only_cibuildwheels_container_has_is_passed_over(plan, project, said):
    (project("") / "tests.txt").write_text("pytest  # the runner\nsix>=1\n")
    made = plan("""
        [tool.cibuildwheel]
        before-all = "sh get-zmq.sh"
        environment = { ZMQ = "/usr/local", CFLAGS = "-O3", PIP_PRE = "1", IN = "{project}/a" }
        test-requires = ["--only-binary :all:", "--pre", "attrs", "-r {project}/tests.txt"]
        test-command = "pytest"
    """)
    assert made.environment == {"CFLAGS": "-O3"}
    assert made.requirements == ("attrs", "pytest", "six>=1")
    assert "Not used: before-all, environment.IN, environment.PIP_PRE, environment.ZMQ, " in said()


def test_a_release_keeps_its_tests_and_what_needs_preparing(plan):
    made = plan(CIBUILDWHEEL, downloaded=True)
    assert (made.test_command, made.requirements, made.environment["A"]) == (None, (), "1")
    prepared = CIBUILDWHEEL.replace('skip = "pp*"', 'before-all = "sh get-blas.sh"')
    assert plan(prepared, downloaded=True).environment == {}


@pytest.mark.parametrize(
    ("line", "steps"),
    [
        ("""python -c 'print("$a; *")' # why""", [Step(("python", "-c", 'print("$a; *")'))]),
        ("a \\\n -k 'b c'\nd;e", [Step(("a", "-k", "b c")), Step(("d",)), Step(("e",))]),
        (
            "export A=1 && cd {project} && cd tests && B='2 3' pytest",
            [Step(("pytest",), {"A": "1", "B": "2 3"}, "{project}/tests")],
        ),
    ],
)
def test_a_line_for_a_shell_becomes_steps(plan, line, steps):
    made = plan(f"[tool.cibuildwheel]\ntest-command = {json.dumps(line)}")
    assert list(made.test_command.steps) == steps


@pytest.mark.parametrize(
    "line",
    [
        *("a | b", "a || b", "a > b", "(a)", "a $B", 'a "$(b)"', "a *.py", "a 'b", "cd / && a"),
        *("bash {project}/run", "{project}/run.sh", "python -m pip install a", "a {wheel}"),
    ],
)
def test_a_line_that_needs_the_shell_is_refused(plan, line):
    table = f"[tool.cibuildwheel]\ntest-requires = 'a'\ntest-command = {json.dumps(line)}"
    with pytest.raises(InputError, match=r"(?s)cannot run on the target.*--test-command"):
        plan(table)
    assert plan(table, test_command="pytest").requirements == ("a",)
    assert plan(table, test=False).test_command is None


@pytest.mark.parametrize(("inherit", "value"), [("append", "OFF"), ("prepend", "ON")])
def test_the_later_of_two_inherited_config_settings_wins(plan, inherit, value):
    made = plan(f"""
        [tool.cibuildwheel]
        config-settings = "cmake.define.X=ON a=1 a=2"
        [[tool.cibuildwheel.overrides]]
        select = "*"
        inherit.config-settings = "{inherit}"
        config-settings = "cmake.define.X=OFF"
    """)
    assert made.config_settings == {"cmake.define.X": value, "a": ["1", "2"]}


def test_a_recipes_keys_lie_under_the_options(tmp_path, project):
    (tmp_path / "recipe.toml").write_text("""
        name = "tiny"
        test-command = "pytest"
        test-requirements = ["pytest"]
        backend = { config-settings = { a = "1", b = "1" }, environment = { A = "1", B = "1" } }
    """)
    asked = {"config_settings": {"b": "2"}, "environment": {"B": "2"}, "requirements": ["six"]}
    made = plan_wheel(tmp_path, tree=project('[tool.buildkit]\nenv = ["C=1"]'), **asked)
    assert (made.config_settings, made.environment) == ({"a": "1", "b": "2"}, {"A": "1", "B": "2"})
    assert (str(made.test_command), made.requirements) == ("pytest", ("pytest", "six"))


@pytest.mark.parametrize(
    ("cpu", "has", "lacks"),
    [(None, "OPENMP", "SSE42"), ("x86-64-v2", "SSE42", "AVX"), ("x86-64-v3", "FMA", "AVX512")],
)
def test_llamas_vector_instructions_follow_the_profile(tmp_path, cpu, has, lacks):
    (tmp_path / "p.toml").write_text('extends = "manylinux_2_28"\n' + f'cpu = "{cpu}"' * bool(cpu))
    defines = plan_wheel("llama-cpp-python", tmp_path / "p.toml", test=False).defines
    assert (defines[f"GGML_{has}"], defines["GGML_NATIVE"]) == ("ON", "OFF")
    assert f"GGML_{lacks}" not in defines
