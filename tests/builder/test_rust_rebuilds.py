"""After an edit, a fetched crate is compiled again only if something that it reads has changed."""

import pytest

from tests.support.applications import commit
from tests.support.backends import BINDINGS
from tests.support.builds import OLD_GLIBC, build, evaluate
from tests.support.projects import write_tree

pytestmark = pytest.mark.toolchain

# None of the inputs below is declared to Cargo.
MACROS = """
    extern crate proc_macro;
    use proc_macro::TokenStream;
    #[proc_macro]
    pub fn number_in(variable: TokenStream) -> TokenStream {
        let file = std::env::var(variable.to_string()).unwrap();
        std::fs::read_to_string(file).unwrap().parse().unwrap()
    }
    #[proc_macro]
    pub fn now(_: TokenStream) -> TokenStream {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as i32;
        now.to_string().parse().unwrap()
    }
"""
GENERATOR = """
    fn main() {
        println!("cargo:rerun-if-changed=build.rs");
        let path = |name| std::path::PathBuf::from(std::env::var(name).unwrap());
        let original = path("NUMBER").with_file_name("for_script.rs");
        std::fs::copy(original, path("OUT_DIR").join("number.rs")).unwrap();
    }
"""
CRATES = {
    "macros": MACROS,
    "clock": "pub const VALUE: i32 = macros::now!();",
    "by_macro": "pub const VALUE: i32 = macros::number_in!(NUMBER);",
    "by_script": 'pub const VALUE: i32 = include!(concat!(env!("OUT_DIR"), "/number.rs"));',
    "indirect": "pub const VALUE: i32 = by_script::VALUE;",
}
LIBRARY = """
    #[no_mangle] pub extern "C" fn total(question: usize) -> i32 {
        [clock::VALUE, by_macro::VALUE, indirect::VALUE, 1][question]
    }
"""


def write_project(folder):
    """A project whose crates come from a git repository."""
    files = {"Cargo.toml": f"workspace.members = {list(CRATES)}", "by_script/build.rs": GENERATOR}
    for name, code in CRATES.items():
        needed = "by_script" if name == "indirect" else "macros"
        rest = f"dependencies.{needed}.path = '../{needed}'"
        files[f"{name}/src/lib.rs"] = code
        files[f"{name}/Cargo.toml"] = (
            f"package = {{ name = '{name}', version = '1.0.0', edition = '2021' }}\n"
            + ("lib.proc-macro = true" if name == "macros" else rest)
        )
    commit(crates := write_tree(folder / "crates", files), "v1")
    project = BINDINGS["setuptools-rust"]
    needs = "".join(f"{name}.git = '{crates.as_uri()}'\n" for name in CRATES)
    own = {
        "Cargo.toml": project["Cargo.toml"] + needs,
        ".cargo/config.toml": "env.NUMBER = { value = 'for_macro.rs', relative = true }",
        "lib.rs": LIBRARY,
        "for_macro.rs": "1",
        "for_script.rs": "1",
    }
    return write_tree(folder / "project", project | own)


def test_only_the_crates_that_an_edit_reaches_are_compiled_again(cli, tmp_path):
    project = write_project(tmp_path)

    def answers_after(edits):
        write_tree(project, edits)
        wheel = build(cli, project, *OLD_GLIBC, "--no-test", "-o", tmp_path / "dist")
        return evaluate(cli, wheel, "*map(tiny.total, range(4))", *OLD_GLIBC).split()

    compiled_at, *others = answers_after({})
    assert others == ["1", "1", "1"]
    edits = {"lib.rs": LIBRARY.replace("1]", "2]"), "for_script.rs": "3"}
    assert answers_after(edits) == [compiled_at, "1", "3", "2"]
    assert answers_after({"for_macro.rs": "4"})[1:] == ["4", "3", "2"]
