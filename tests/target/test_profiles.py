import json
import platform

import pytest

from buildkit import InputError, list_profiles, load_profile
from tests.support.projects import write_tree


def test_the_promised_profiles_ship():
    versions = {profile.name: profile.libc.version for profile in list_profiles()}
    assert versions.items() >= {
        ("host", platform.libc_ver()[1]),
        ("manylinux_2_17", "2.17"),
        ("manylinux_2_28", "2.28"),
        ("occlum", "2.31"),
        ("occlum-2.35", "2.35"),
    }


def test_tables_merge_lists_replace_and_paths_start_at_their_own_file(tmp_path):
    write_tree(
        tmp_path,
        {
            "site/base.toml": """
                extends = "occlum"
                libc.sysroot = "root"
                compiler = { cc = "bin/cc", cxx = "g++" }
                flags = { c = ["-g"], cxx = ["-g"] }
            """,
            "node.toml": 'extends = "site/base.toml"\nflags.c = ["-Os"]\nlibc.version = "2.35"',
        },
    )
    profile = load_profile(tmp_path / "node.toml")
    assert profile.name == "node"
    assert (profile.flags.c, profile.flags.cxx) == (("-Os",), ("-g",))
    assert (profile.libc.version, profile.libc.libdir) == ("2.35", "/opt/occlum/glibc/lib")
    assert profile.libc.sysroot == tmp_path / "site/root"
    assert (profile.compiler.cc, profile.compiler.cxx) == (str(tmp_path / "site/bin/cc"), "g++")


def test_a_profile_with_another_libc_is_no_longer_this_machine(tmp_path):
    write_tree(tmp_path, {"p.toml": 'extends = "host"\nlibc.version = "2.17"'})
    assert load_profile("host").native
    assert not load_profile(tmp_path / "p.toml").native


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    text = 'Extends = "OCCLUM"\r\ndescription = "café"\r\n[Compiler]\r\nFAMILY = "Clang"\r\n'
    (tmp_path / "p.TOML").write_bytes(text.encode(encoding))
    profile = load_profile(tmp_path / "p.TOML")
    assert (profile.libc.version, profile.compiler.family) == ("2.31", "clang")
    assert profile.description == "café"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('arch = "x86_64"\n[libc]\nversoin = "2.17"', ["p.toml:3", "libc.versoin", "'version'?"]),
        ('# a comment\nextends = "oclum"', ["p.toml:2", "'occlum'?"]),
        ('extends = "p.toml"', ["p.toml:1", "cycle: p.toml -> p.toml"]),
        ('extends = "other.toml"', ["other.toml:1", "p.toml -> other.toml -> p.toml"]),
        ('extends = "gone.toml"', ["p.toml:1", "no profile file"]),
        ('extends = "host"\ncpu = "x86_64-v3"', ["p.toml:2", "'x86-64-v3'?"]),
        ('extends = "host"\n[python]\nversion = 3.10', ["p.toml:3", "in quotes"]),
        ('extends = "host"\n[flags]\nc = "-g"', ["p.toml:3", "a list"]),
        ('extends = "host"\n[flags]\nc = ["-g\\nmessage()"]', ["p.toml:3", "line breaks"]),
        ('extends = "host"\nlibc.rpath = ["lib"]', ["p.toml:2", "absolute path"]),
        ('extends = "host"\ncompiler.cc = "gcc"', ["p.toml:2", "Name both"]),
        ('extends = "host"\nExtends = "host"', ["repeated key"]),
        ("format = 2\nnovelty = 1", ["p.toml:1", "Upgrade buildkit"]),
        ("[libc", ["not valid TOML"]),
        ("", ["which libc version"]),
    ],
)
def test_bad_profiles_name_the_place_and_the_fix(tmp_path, text, expected):
    write_tree(tmp_path, {"p.toml": text, "other.toml": 'extends = "p.toml"'})
    with pytest.raises(InputError) as raised:
        load_profile(tmp_path / "p.toml")
    assert all(part in str(raised.value) for part in expected), raised.value


@pytest.mark.parametrize(
    ("feature", "lacking"),
    [
        ("getrusage", True),
        ("sysinfo", False),
        ("/proc/self/statm", True),
        ("/proc/self/stat", False),
        ("/proc/self", False),
        ("/proc/self/fd/3", False),
        ("/sys/fs/cgroup", True),
        ("/dev/tty", True),
        ("/etc/passwd", False),
    ],
)
def test_what_a_platform_lacks(feature, lacking):
    assert load_profile("occlum").limits.lacks(feature) is lacking
    assert not load_profile("manylinux_2_17").limits.lacks(feature)


def test_a_shown_profile_loads_again(cli, tmp_path):
    (tmp_path / "copy.toml").write_text(cli("profiles", "occlum-2.35").stdout)
    assert load_profile(tmp_path / "copy.toml") == load_profile("occlum-2.35")


def test_listing_and_unknown_names(cli):
    listed = json.loads(cli("profiles", "--format", "json").stdout)["profiles"]
    assert "occlum" in [profile["name"] for profile in listed]
    result = cli("render", "--profile", "manylinux_2_18")
    assert (result.returncode, result.stdout) == (2, "")
    assert "Did you mean 'manylinux_2_" in result.stderr


SYSTEMS = {
    "manylinux_2_17": "centos7,CentOS-7,centos:7.9,rhel7,el7,amazonlinux2,Amazon Linux 2,amzn2,"
    "manylinux2014,manylinux2014_x86_64,ubuntu18.04,ubuntu1804,ubuntu16.04,debian9,sles15",
    "manylinux_2_28": "rhel8,RHEL 9,rhel8.10,rocky8,rockylinux:9,AlmaLinux_8,centos-stream-9,ubi8,"
    "ubuntu20,ubuntu22.04,ubuntu26.04,debian10,debian12,al2023",
    "manylinux_2_28-aarch64": "rhel8-aarch64",
    "musllinux_1_2": "alpine,ALPINE,alpine:latest,alpine3.13,alpine3.20,alpine-3.22.1",
}


@pytest.mark.parametrize(
    ("system", "name"), [(each, name) for name in SYSTEMS for each in SYSTEMS[name].split(",")]
)
def test_a_system_leads_to_the_very_profile_that_suits_it(system, name):
    assert load_profile(system) == load_profile(name)


@pytest.mark.parametrize(
    "system", ["centos6", "rhel6.10", "manylinux2010", "alpine3.12", "alpine3.9", "centos7-aarch64"]
)
def test_no_profile_is_too_new_for_its_system(system):
    with pytest.raises(InputError, match="No built-in profile suits"):
        load_profile(system)


@pytest.mark.parametrize("name", ["ubuntu", "rhel79", "alpine312", "debian1..2", "7", "", "-"])
def test_what_names_no_release_is_unknown(name):
    with pytest.raises(InputError, match="Unknown profile"):
        load_profile(name)


def test_a_profile_extends_a_system_unless_a_file_has_that_name(tmp_path):
    write_tree(tmp_path, {"p.toml": 'extends = "rhel8"'})
    assert load_profile(tmp_path / "p.toml").libc.version == "2.28"
    write_tree(tmp_path, {"rhel8": 'libc.version = "2.31"'})
    assert load_profile(tmp_path / "p.toml").libc.version == "2.31"
