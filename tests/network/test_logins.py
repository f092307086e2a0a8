from unittest.mock import patch

from buildkit.network.settings import Logins


def test_a_login_may_arrive_while_another_download_looks_for_one(tmp_path):
    """Each of rattler's downloads has its own thread, and adds the login in its address."""
    logins = Logins(tmp_path / "netrc", ["https://a:1@host/one", "https://b:2@host/two"])

    def meanwhile(paths):
        logins.add("https://c:3@host/three")
        return paths[0]

    with patch("os.path.commonpath", meanwhile):
        assert logins.find("https://host/one/file") == ("a", "1")
