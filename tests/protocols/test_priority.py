"""Inside a worker, one client's priority cannot put it ahead of another client."""

from tsllm.protocols.http.body import Call
from tsllm.work import clients


def test_a_negative_priority_counts_only_while_there_is_one_client(tiny_api, monkeypatch):
    def priority(client, asked):
        token = clients.enter_client(client)
        try:
            body = {"prompt": "Hi", "priority": asked}
            (generation,) = tiny_api.service.open(
                Call({"body": body}, "v1/completions", "application/json")
            ).generations
            return generation.priority
        finally:
            clients.leave_client(token)

    monkeypatch.setattr(clients, "_seen", set())
    assert [priority(*each) for each in [("", 0), ("a", -5), ("b", 0), ("a", -5), ("a", 5)]] == [0, -5, 0, 0, 5]
