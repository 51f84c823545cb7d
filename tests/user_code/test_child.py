"""The process behind reward workers and the math grader."""

import os
import pickle

import pytest

from rollwise.user_code.child import Child


@pytest.fixture
def echo(tmp_path, monkeypatch):
    (tmp_path / "echo_server.py").write_text(
        "import os\n"
        "def serve(connection):\n"
        "    while True:\n"
        "        request = connection.recv()\n"
        "        if request == 'fork' and (pid := os.fork()) == 0:\n"
        "            try:\n"
        "                connection.send('from the fork')\n"
        "            finally:\n"
        "                os._exit(0)\n"
        "        if request == 'fork':\n"
        "            os.waitpid(pid, 0)\n"
        "        connection.send(request)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    child = Child("echo_server")
    yield child
    child.close()


def test_a_fork_of_the_child_cannot_reply(echo):
    requests = ["first", "fork", "last"]
    assert [echo.ask(pickle.dumps(request), 120) for request in requests] == requests


def test_a_fork_of_the_parent_can_neither_use_nor_kill_the_child(echo):
    assert echo.ask(pickle.dumps("first"), 120) == "first"
    if (pid := os.fork()) == 0:
        try:
            echo.ask(pickle.dumps("from the fork"), 0)
        finally:
            echo.close()
            os._exit(0)
    os.waitpid(pid, 0)
    assert echo.ask(pickle.dumps("last"), 120) == "last"


def test_the_childs_own_thread_causes_no_warning_at_a_fork(request, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONWARNINGS", "default")
    assert request.getfixturevalue("echo").ask(pickle.dumps("fork"), 120) == "fork"
    assert "multi-threaded" not in capfd.readouterr().err
