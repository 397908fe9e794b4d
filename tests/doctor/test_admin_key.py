import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from coordinator.cli import main
from coordinator.demo.launch import local_url
from coordinator.doctor.cli import KEY_VARIABLE


class AdminPort(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200 if self.headers["authorization"] == "Bearer secret" else 401)
        self.end_headers()
        self.wfile.write(b'{"ok": true, "instances": []}')


@pytest.fixture(scope="module")
def admin_url():
    with HTTPServer(("127.0.0.1", 0), AdminPort) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield local_url(server.server_port)
        server.shutdown()


@pytest.mark.parametrize(("key", "status"), [("secret\r\n", 0), ("secret\nmore", 2), ("secret-é", 2), ("other", 2)])
def test_a_key_is_read_as_people_save_it_and_is_never_shown(admin_url, monkeypatch, capsys, key, status):
    monkeypatch.setenv(KEY_VARIABLE, key)
    assert main(["doctor", "--coordinator", admin_url]) == status
    errors = capsys.readouterr().err
    assert "secret" not in errors
    assert (KEY_VARIABLE in errors) == bool(status)


def test_a_password_in_the_url_is_refused_and_not_shown(admin_url, capsys):
    assert main(["doctor", "--coordinator", admin_url.replace("://", "://me:secret@")]) == 2
    errors = capsys.readouterr().err
    assert KEY_VARIABLE in errors and "secret" not in errors


@pytest.mark.parametrize("name", ["absent.pem", "empty.pem"])
def test_a_bad_ca_file_is_named(admin_url, tmp_path, capsys, name):
    (tmp_path / "empty.pem").touch()
    assert main(["doctor", "--coordinator", admin_url, "--ca-file", str(tmp_path / name)]) == 2
    assert capsys.readouterr().err == f"doctor: --ca-file: cannot read a PEM certificate from {tmp_path / name}\n"
