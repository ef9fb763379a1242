import http.client
import json
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
import trustme

from hutch.testing import Reply, ScriptedModel

BODY = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def connect(model):
    return closing(http.client.HTTPConnection(model.url.removeprefix("http://")))


def post(connection, body=BODY, path="/v1/messages"):
    connection.request("POST", path, json.dumps(body))
    return connection.getresponse()


def test_the_spec_has_the_url_in_each_sdks_form(model):
    assert model.spec() == {"baseUrl": model.url, "api": "anthropic", "model": "scripted"}
    assert model.spec("gemini")["baseUrl"] == model.url
    assert model.base_url("openai-chat") == model.base_url("openai-responses") == f"{model.url}/v1"
    with pytest.raises(ValueError, match="choose from anthropic"):
        model.spec("openai")


def test_a_model_has_no_url_until_it_starts():
    with pytest.raises(RuntimeError, match="start"):
        ScriptedModel().spec()


def test_any_prefix_and_query_are_served(model):
    model.play("ok")
    with connect(model) as connection:
        assert post(connection, path="/proxy/api/v1/messages?beta=true").status == 200
    assert model.requests[0].path == "/proxy/api/v1/messages?beta=true"


def test_one_connection_serves_many_requests(model):
    model.play("one", "two")
    with connect(model) as connection:
        post(connection, BODY | {"stream": True}).read()
        first = connection.sock
        assert b"two" in post(connection).read()
        assert connection.sock is first is not None


def test_a_large_chunked_body_is_read(model):
    model.play("ok")
    text = "x" * 20_000_000
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    response = httpx.post(f"{model.url}/v1/messages", content=iter([body[:10], body[10:]]))
    assert response.status_code == 200
    assert len(model.requests[0].text) == len(text)


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status"),
    [
        ("POST", "/v1/embeddings", "{}", {}, 404),
        ("POST", "/v1/messages", "not json", {}, 400),
        ("POST", "/v1/messages", "[]", {}, 400),
        ("POST", "/v1/messages", "{}", {}, 400),
        ("POST", "/v1/messages", None, {"content-length": "many"}, 400),
        ("POST", "/v1/messages", None, {"content-length": str(128 * 2**20 + 1)}, 413),
        ("GET", "/v1/models", None, {}, 404),
        ("GET", "/v1/responses", None, {"upgrade": "websocket"}, 426),
    ],
)
def test_a_bad_request_is_refused(model, method, path, body, headers, status):
    with connect(model) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        assert response.status == status
        assert json.load(response)["error"]["message"]


def test_a_hundred_requests_are_served_at_once():
    everyone = threading.Barrier(100, timeout=60)

    def wait_for_everyone(request):
        everyone.wait()
        return "ok"

    def call(_):
        with connect(model) as connection:
            return post(connection).status

    with ScriptedModel(wait_for_everyone) as model, ThreadPoolExecutor(100) as pool:
        assert list(pool.map(call, range(100))) == [200] * 100


def test_a_hundred_thousand_deltas_all_arrive(model):
    model.play(Reply(["x"] * 100_000))
    with connect(model) as connection:
        assert post(connection, BODY | {"stream": True}).read().count(b'"text_delta"') == 100_000


def test_a_delta_is_sent_before_the_interval_and_closing_ends_the_wait(model):
    model.play(Reply("one two", interval=3600))
    with connect(model) as connection:
        response = post(connection, BODY | {"stream": True})
        assert any(b'"one "' in line for line in response)
        model.close()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_closing_drops_a_delayed_reply(model):
    arrived = threading.Event()
    model.play(lambda request: arrived.set() or Reply("late", delay=3600))
    with connect(model) as connection:
        connection.request("POST", "/v1/messages", json.dumps(BODY))
        arrived.wait()
        model.close()
        with pytest.raises(ConnectionError):
            connection.getresponse()


def test_a_client_that_leaves_makes_no_noise(model, capfd):
    threads = []
    model.play(lambda request: threads.append(threading.current_thread()) or Reply(["x"] * 100_000))
    with connect(model) as connection:
        post(connection, BODY | {"stream": True}).close()
    threads[0].join()
    assert capfd.readouterr() == ("", "")


def test_a_closed_models_port_can_be_taken_over(model):
    with connect(model) as connection:
        post(connection).read()
        model.close()
    with ScriptedModel(["again"], port=connection.port), connect(model) as connection:
        assert b"again" in post(connection).read()


def test_tls_is_served_past_a_silent_client():
    authority = trustme.CA()
    serving, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    authority.configure_trust(trusting)
    with ScriptedModel(["secure"], ssl_context=serving) as model:
        url = httpx.URL(f"{model.url}/v1/messages")
        with socket.create_connection((url.host, url.port)):
            assert "secure" in httpx.post(url, json=BODY, verify=trusting).text
