"""What --peer allows and --advertise accepts. Nothing here makes a connection."""

import subprocess

import pytest
from support import COMMAND

import tensorlib as tl
from tensorlib_service.peers import check_settings
from tensorlib_service.peers.origins import Allowed
from tensorlib_service.settings import Settings

ALLOWED = Allowed(
    ["http://Node-1:8470/", "https://node-2", " 10.1.0.0/16", "fd00::/64", "10.2.0.9"]
)


@pytest.mark.parametrize(
    ("url", "spelled"),
    [
        ("HTTP://node-1:8470", "http://node-1:8470"),
        ("https://node-2:443/", "https://node-2:443"),
        ("http://10.1.200.3:9", "http://10.1.200.3:9"),
        ("https://10.2.0.9", "https://10.2.0.9:443"),
        ("http://[FD00:0::7]:8470", "http://[fd00::7]:8470"),
    ],
)
def test_peers_match_in_any_spelling(url, spelled):
    assert str(ALLOWED.check(url)) == spelled


@pytest.mark.parametrize(
    "url",
    [
        "http://node-1:8471",
        "https://node-1:8470",
        "http://node-2:443",
        "http://node-1.example:8470",
        "http://10.2.0.10:8470",
        "http://10.1.0.1.example:8470",
        "http://10.1.1:8470",
        "http://010.1.0.1:8470",
        "http://[::ffff:10.1.0.1]:8470",
    ],
)
def test_others_are_refused_with_the_flag(url):
    with pytest.raises(tl.AccessDenied, match="--peer"):
        ALLOWED.check(url)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "node-1:8470",
        "file://node-1:8470",
        "http://node-1:8470@other",
        "http://node-1:8470/path",
        "http://node-1:8470?x",
        "http://node-1:8470\n",
        "http://10.1.0.1:0",
        "http://10.1.0.1:65536",
        "http://[fd00::1%eth0]:1",
        "http://[fd00:::1]:1",
        "http://a..b:1",
    ],
)
def test_malformed_addresses_are_refused(url):
    with pytest.raises(tl.InvalidInput, match="write it like"):
        ALLOWED.check(url)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peers": ("node-1:8470",)}, "--peer 'node-1:8470' is neither"),
        ({"peers": ("10.0.0.5/8",)}, "--peer '10.0.0.5/8' is neither"),
        ({"advertise": "node-1"}, "--advertise 'node-1'"),
        ({"advertise": "http://0.0.0.0:8470"}, "own address"),
        ({"advertise": "http://node-1", "http": False}, "--no-http"),
    ],
)
def test_bad_settings_name_their_flag(settings, message):
    with pytest.raises(tl.InvalidInput, match=message):
        check_settings(Settings("unused", **settings))


def test_advertise_gets_one_spelling_and_a_warning_if_it_cannot_be_reached(caplog):
    settings = check_settings(Settings("unused", host="0.0.0.0", advertise="HTTP://Node-1/"))
    assert (settings.advertise, caplog.text) == ("http://node-1:80", "")
    check_settings(Settings("unused", advertise="http://node-1"))
    assert "set --host" in caplog.text


def test_the_command_refuses_before_it_makes_a_store(shm_path):
    command = [*COMMAND, "serve", "--store", shm_path / "store", "--no-http", "--peer", "x"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode and "--peer 'x'" in result.stderr
    assert not any(shm_path.iterdir())
