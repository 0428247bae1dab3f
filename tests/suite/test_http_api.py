"""The API against its own OpenAPI document, and over TLS."""

import json
import ssl
import subprocess
import urllib.request

from harness import BINARY, eventually, fetch, tool

# A schema cannot say which texts are times, and loosely typed arguments are accepted on purpose.
NOT_EXPRESSIBLE = "positive_data_acceptance,negative_data_rejection"
# An unfit node answers 503 on purpose.
SETTINGS = """
[[operations]]
include-path = "/api/v1/health"
checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "503"]
"""


def test_the_server_does_what_its_openapi_document_says(node):
    node.serve_demo()
    (node.dir / "schemathesis.toml").write_text(SETTINGS)
    command = [tool("schemathesis"), "run", f"{node.url}/api/v1/openapi.json", "--url", node.url, "--checks", "all"]
    options = ["--exclude-checks", NOT_EXPRESSIBLE, "--max-examples", "25", "--seed", "1"]
    done = subprocess.run([*command, *options], cwd=node.dir, capture_output=True, text=True)
    paths = json.loads(fetch(f"{node.url}/api/v1/openapi.json")[1])["paths"]
    tested = f"Tested: {sum(len(methods) for methods in paths.values())}\n"
    assert len(paths) > 12 and done.returncode == 0 and tested in done.stdout, done.stdout[-6000:] + done.stderr


def test_a_remote_node_is_asked_over_tls_with_a_token(node):
    def openssl(arguments):
        new_key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        subprocess.run(["openssl", *f"{new_key} {arguments}".split()], cwd=node.dir, check=True, capture_output=True)

    openssl("-subj /CN=authority -keyout ca.key -out ca.pem")
    leaf = "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    openssl(f"-subj /CN=localhost -CA ca.pem -CAkey ca.key -keyout key.pem -out cert.pem {leaf}")
    tokens, url = node.dir / "tokens", f"https://localhost:{node.port}"
    tokens.write_text("suite-token\n")
    tls = ["--tls-cert", node.dir / "cert.pem", "--tls-key", node.dir / "key.pem"]
    node.spawn(BINARY, "serve", "--demo", "--listen", str(node.port), "--token-file", tokens, *tls, env=node.env)
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=node.dir / "ca.pem"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
    eventually(lambda: opener.open(f"{url}/readyz").status == 200)

    assert node.cli("gpus", "--url", url, "--token-file", tokens, "--ca-file", node.dir / "ca.pem")["count"] == 8
    for flags, cause in [(["--token-file", tokens], "certificate"), (["--ca-file", node.dir / "ca.pem"], "token")]:
        refused = subprocess.run([BINARY, "gpus", "--url", url, *flags], env=node.env, capture_output=True, text=True)
        assert refused.returncode == 1 and cause in refused.stderr, refused.stderr
