import pytest

from buildkit import InputError


@pytest.mark.parametrize(
    "address",
    [
        "https://me:secret@host/a",
        "https://secret@host",
        "http://m@e:secret@h/",
        "http://h/?t=secret",
    ],
)
def test_credentials_stay_out_of_errors(address):
    message = str(InputError(f"Cannot reach {address} today."))
    assert "secret" not in message
    assert message.endswith(" today.")
