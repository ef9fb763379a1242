import functools
import json
import ssl
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme

from hutch import Agent, BuildError, SpecError, load_spec, setup_hash
from hutch.images.plan import plan
from hutch.spec.dependencies import gather


@pytest.fixture
def write(tmp_path):
    def write(name, *dependencies, **keys):
        path = tmp_path / f"{name}.json"
        path.parent.mkdir(exist_ok=True)
        spec = {"name": path.stem, "cli": "pi", "setup": [{"name": "s", "run": f"echo {name}"}], **keys}
        path.write_text(json.dumps({**spec, "registryDependencies": dependencies}))
        return path

    return write


class Site(SimpleHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith("/to?"):
            return super().do_GET()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/to?"))
        return self.end_headers()


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Serves the test's folder over https."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Site, directory=tmp_path)) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def middle_layers(path):
    spec = load_spec(path)
    return [(layer.title, layer.gets_env) for layer in plan(spec, gather(spec), "")[1:-1]]


def test_each_dependency_is_layered_once_after_its_own(write):
    write("lib/base", packages=["jq"])
    write("lib/left", "base.json")
    write("right", "lib/base.json")
    titles = [title for title, _ in middle_layers(write("top", "lib/left.json", "right.json"))]
    owners = ["base's ", "left's ", "right's ", ""]
    assert titles == ["packages of base", *(f'{owner}setup step 1 "s"' for owner in owners)]


def test_only_packages_and_setup_are_taken(write):
    top = write("top", write("base").name)
    before = setup_hash(top)
    write("base", image="other", user="kit", cliVersion="0.80.2", env={"A": "${TEST_UNSET}"})
    assert setup_hash(top) == before
    write("base", packages=["jq"])
    assert setup_hash(top) != before


def test_a_cycle_is_spelled_out(write):
    write("b", "a.json")
    with pytest.raises(SpecError, match=r"cycle: \S+/b.json -> \S+/a.json -> \S+/b.json"):
        setup_hash(write("a", "b.json"))


def test_a_mistake_in_a_dependency_names_its_file_and_place(write):
    write("base", packages="jq")
    with pytest.raises(SpecError, match=r"Dependencies\[0\]: \S+/base.json, \$.packages: must be a list"):
        setup_hash(write("top", "base.json"))


def test_a_remote_spec_finds_its_own_beside_it_and_gets_no_env(write, site):
    write("lib/base")
    write("lib/remote", "base.json")
    assert middle_layers(write("top", f"{site}/to?/lib/remote.json")) == [
        ('base\'s setup step 1 "s"', False),
        ('remote\'s setup step 1 "s"', False),
        ('setup step 1 "s"', True),
    ]


async def test_a_remote_step_runs_without_the_specs_variables(write, site, spec):
    write("remote", setup=[{"name": "Look", "run": "echo ${TOKEN:-nothing}; exit 1"}])
    with pytest.raises(BuildError, match='remote\'s setup step 1 "Look" exited 1\n  nothing'):
        await Agent.load(
            {**spec, "env": {"TOKEN": "secret"}, "registryDependencies": [f"{site}/remote.json"]}
        )


def test_a_remote_spec_reaches_no_file_and_no_plain_http(write, site):
    local = write("local")
    write("by-path", str(local))
    write("by-url", local.as_uri())
    write("round", f"{site}/round.json")
    plain = f"{site.replace('https', 'http')}/local.json"
    reasons = {
        f"{site}/by-path.json": "answered 404",
        f"{site}/by-url.json": "is not https",
        f"{site}/round.json": "cycle",
        plain: "is not https",
        f"{site}/to?{plain}": "is not https",
    }
    with pytest.raises(SpecError) as raised:
        setup_hash(write("top", *reasons))
    for problem, reason in zip(raised.value.problems, reasons.values(), strict=True):
        assert reason in problem.message


def test_a_server_that_no_known_authority_vouches_for_is_refused(write, site, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(SpecError, match="CERTIFICATE_VERIFY_FAILED"):
        setup_hash(write("top", f"{site}/{write('remote').name}"))
