"""Checks on the sockets of a run that is training."""

import contextlib
import http.client
import socket

import psutil


def listening(process):
    """A UDP socket that is not connected takes datagrams from anyone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [
            each.laddr
            for each in process.net_connections("inet")
            if each.status == psutil.CONN_LISTEN
            or (each.type == socket.SOCK_DGRAM and not each.raddr)
        ]
    return []


def assert_listens_on_loopback_only(run):
    found = [
        (" ".join(process.cmdline()), address.ip.removeprefix("::ffff:"))
        for process in [run.process, *run.family()]
        for address in listening(process)
    ]
    assert [each for each in found if each[1] not in ("127.0.0.1", "::1")] == []
    # The ranks, with gloo and torch's store, are forks of the fork server.
    for program in "supervisor", "runtime.agent", "gcs_server", "raylet", "ray::", "fork_server":
        assert any(program in command for command, _ in found), f"saw no socket of {program}"


def assert_own_ports_demand_the_token(run, nodes):
    head = run.head()[0].environ()
    control, token = int(head["OUTLAST_CONTROL_PORT"]), head["OUTLAST_TOKEN"]
    # What a caller with the token gets for each of these incomplete requests.
    requests = {
        (control, "POST", "/report"): 400,
        (control, "POST", "/echo"): 200,
        (control, "GET", "/agent?node=stranger"): 400,
    }
    for node in nodes:
        (address,) = listening(run.node(node)[0])
        requests[address.port, "GET", "/step-000000000-epoch-0-attempt-0/0"] = 404
    for request, with_token in requests.items():
        answers = [_status(*request, given) for given in (None, "", token[:-1], token)]
        assert answers == [401, 401, 401, with_token], request


def _status(port, method, path, token):
    headers = {} if token is None else {"Authorization": f"Bearer {token}"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as link:
        link.request(method, path, headers=headers)
        return link.getresponse().status
