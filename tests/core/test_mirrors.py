from buildkit.network.settings import apt_mirrors
from tests.support.projects import write_tree


def test_apt_mirrors_in_both_formats(tmp_path):
    write_tree(
        tmp_path,
        {
            "sources.list": """
                deb [arch=amd64] http://one.invalid/debian/ stable main
                # deb http://off.invalid/debian stable main
                deb http://me:secret@private.invalid/debian stable main
            """,
            "sources.list.d/a.sources": "URIs: https://two.invalid/ubuntu\n",
            "sources.list.d/b.list": "deb https://vendor.invalid/apt stable main\n",
        },
    )
    assert apt_mirrors(tmp_path) == ["http://one.invalid/debian", "https://two.invalid/ubuntu"]
