"""Requirements files, as pip reads them and as people save them."""

import pytest

from buildkit import InputError
from buildkit.index.requirements import UNNAMED, Requirements
from tests.support.web import serving

FILE = """\
# The service
NumPy >= 1.2, <3   # why
fastapi[standard]==0.1 ; python_version >= "3.9" \\
    --hash=sha256:AB \\
    --hash sha256:cd
    # via café

ujson --config-settings=a=b -C 'c=d e'
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, **how):
        (path := tmp_path / "requirements.txt").write_text(text, **{"encoding": "utf-8"} | how)
        (found := Requirements()).read(path.as_uri())
        return found

    return run


@pytest.mark.parametrize(
    "how",
    [{}, {"encoding": "utf-8-sig"}, {"encoding": "utf-16", "newline": "\r\n"}, {"newline": "\r"}],
)
def test_lines_with_their_options(read, how):
    numpy, fastapi, ujson = read(FILE, **how).wanted
    assert (str(numpy.requirement), numpy.where) == ("NumPy<3,>=1.2", "requirements.txt:2")
    assert str(fastapi.requirement) == 'fastapi[standard]==0.1; python_version >= "3.9"'
    assert (fastapi.hashes, fastapi.where) == ({"sha256:ab", "sha256:cd"}, "requirements.txt:3")
    assert ujson.config_settings == ("a=b", "c=d e")


def test_files_that_name_others_and_each_other(read, tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/base.txt").write_text("b\n-r ../requirements.txt\n--constraint=limits.txt")
    (tmp_path / "more/limits.txt").write_text("b<2\n")
    found = read("a\n-rmore/base.txt\n")
    assert [str(each.requirement) for each in found.wanted] == ["a", "b"]
    assert [(str(it.requirement), it.where) for it in found.constraints] == [
        ("b<2", "more/limits.txt:1")
    ]


def test_a_file_on_the_web(read, tmp_path):
    with serving(tmp_path / "site") as site:
        (site.folder / "one.txt").write_text("-r two.txt")
        (site.folder / "two.txt").write_text("a")
        assert [each.requirement.name for each in read(f"-r {site.url}/one.txt").wanted] == ["a"]


def test_options_lie_over_pips_settings(read, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "word")
    (tmp_path / "our wheels").mkdir()
    found = read(
        "-i https://${TOKEN}@a.invalid --pre\n--extra-index-url https://b.invalid\n"
        "-f 'our wheels'\n--no-binary a,b\n"
    )
    assert found.merge_pip_settings(
        {"extra-index-url": "https://old.invalid", "find-links": "/x"}
    ) == {
        "index-url": "https://word@a.invalid",
        "extra-index-url": "https://b.invalid",
        "find-links": f"/x {(tmp_path / 'our wheels').as_uri()}",
        "no-binary": "a,b",
        "pre": "1",
    }


@pytest.mark.parametrize(
    ("line", "name", "extras", "url"),
    [
        ("-e .", UNNAMED, set(), "{here}"),
        ("./my lib[a,b] ; sys_platform == 'linux'", UNNAMED, {"a", "b"}, "{here}/my%20lib"),
        ("lib[a] @ file:my lib", "lib", {"a"}, "{here}/my%20lib"),
        ("a-1-py3-none-any.whl", UNNAMED, set(), "{here}/a-1-py3-none-any.whl"),
        (
            "git+ssh://git@h.invalid/r@v1#egg=lib",
            "lib",
            set(),
            "git+ssh://git@h.invalid/r@v1#egg=lib",
        ),
        ("lib@https://h.invalid/a.zip ; os_name=='posix'", "lib", set(), "https://h.invalid/a.zip"),
        ("lib ; platform_version != 'a/b'", "lib", set(), None),
        ("backports.zstd", "backports.zstd", set(), None),
        ("collective.zip>=1", "collective.zip", set(), None),
    ],
)
def test_paths_and_addresses(read, tmp_path, line, name, extras, url):
    (tmp_path / "my lib").mkdir()
    (tmp_path / "a-1-py3-none-any.whl").touch()
    (wanted,) = (each.requirement for each in read(line).wanted)
    expected = url and url.format(here=tmp_path.as_uri())
    assert (wanted.name, wanted.extras, wanted.url) == (name, extras, expected)
    assert bool(wanted.marker) == (";" in line)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("numpy=1.2", "'numpy=1.2' is not a requirement"),
        ("numpy pandas", "is not a requirement"),
        ("--frobnicate", "unrecognized arguments: --frobnicate"),
        ("-r", "expected one argument"),
        ("-r gone.txt", "there is no file gone.txt"),
        ("./gone", "./gone does not exist"),
        ("a --hash=md5:00", "'md5:00' is not a hash"),
        ("--hash=sha256:00", "--hash belongs to no requirement"),
        ("-f 'open", "No closing quotation"),
    ],
)
def test_a_bad_line_is_named(read, line, words):
    with pytest.raises(InputError, match=r"^requirements\.txt:2: ") as raised:
        read(f"good\n{line}\n")
    assert words in raised.value.cause
