"""An OpenID Connect provider on loopback. It logs in whoever `claims` describes, without asking."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

from joserfc import jwt
from joserfc.jwk import RSAKey

CLIENT = "kernwatch"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        provider, url = self.server, urlsplit(self.path)
        if url.path == "/authorize":
            asked = dict(parse_qsl(url.query))
            # The code is the nonce, which the token must repeat.
            answer = urlencode({"code": asked["nonce"], "state": asked["state"]})
            self.send_response(302)
            self.send_header("Location", f"{asked['redirect_uri']}?{answer}")
            self.end_headers()
        elif url.path == "/keys":
            self._answer({"keys": [provider.key.as_dict(private=False)]})
        else:
            self._answer(
                {
                    "issuer": provider.address,
                    "authorization_endpoint": f"{provider.address}/authorize",
                    "token_endpoint": f"{provider.address}/token",
                    "jwks_uri": f"{provider.address}/keys",
                }
            )

    def do_POST(self):
        provider, now = self.server, int(time.time())
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        claims = {"iss": provider.address, "aud": CLIENT, "sub": "1", "nonce": form["code"]}
        claims |= {"iat": now, "exp": now + 3600, **provider.claims}
        token = jwt.encode({"alg": "RS256", "kid": "1"}, claims, provider.key)
        self._answer({"access_token": "unused", "token_type": "Bearer", "id_token": token})

    def _answer(self, value):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())


@contextmanager
def oidc_provider():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        server.key, server.claims = RSAKey.generate_key(parameters={"kid": "1"}), {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
