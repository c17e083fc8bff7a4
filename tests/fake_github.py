"""A stand-in for GitHub on loopback, and the variables of a workflow that runs against it."""

import json
import os
import re
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

TOKEN = "ghs_0123456789abcdefMadeUpToken"
REPOSITORY = "example/compiler"
BOT = {"login": "github-actions[bot]", "type": "Bot"}


class GitHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.comments, self.requests = [], []
        # The pull request's present head; None where the token may not ask for it.
        self.head = None
        self.read_only = False
        # For the next writes, each a status, headers and whether the write takes effect anyway.
        self.troubles = []
        self.next_pages = self.url

    def add(self, body, user=BOT):
        number = len(self.comments) + 1
        self.comments.append({"id": number, "body": body, "user": user, "html_url": f"/c/{number}"})
        return self.comments[-1]

    def read(self, path, query):
        if "/pulls/" in path and self.head:
            return 200, {"head": {"sha": self.head}}, {}
        if not path.endswith("/comments"):
            return 403, {"message": "Resource not accessible by integration"}, {}
        size, page = min(int(query.get("per_page", [30])[0]), 100), int(query.get("page", [1])[0])
        link = f'<{self.next_pages}{path}?per_page={size}&page={page + 1}>; rel="next"'
        more = {"Link": link} if page * size < len(self.comments) else {}
        return 200, self.comments[(page - 1) * size : page * size], more

    def write(self, path, body):
        if self.read_only:
            return 403, {"message": "Resource not accessible by integration"}, {}
        if len(body) > 65_536:
            return 422, {"message": "Validation Failed"}, {}
        status, headers, stored = self.troubles.pop(0) if self.troubles else (200, {}, True)
        if not stored:
            return status, {"message": "You have exceeded a secondary rate limit"}, headers
        if edited := re.search(r"/comments/(\d+)$", path):
            (comment := self.comments[int(edited[1]) - 1]).update(body=body)
        else:
            comment = self.add(body)
        return status, comment, headers


class _Handler(BaseHTTPRequestHandler):
    def answer(self):
        parts, given = urlsplit(self.path), self.headers["Authorization"]
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((self.command, self.path))
        if given != f"Bearer {TOKEN}":
            status, answer, headers = 401, {"message": f"Bad credentials: {given}"}, {}
        elif self.command == "GET":
            status, answer, headers = self.server.read(parts.path, parse_qs(parts.query))
        else:
            status, answer, headers = self.server.write(parts.path, json.loads(sent)["body"])
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *_):
        pass


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def pull_request_variables(folder, head, base, number=7, branch="topic", source=REPOSITORY):
    sides = {
        "head": {"sha": head, "ref": branch, "repo": {"full_name": source}},
        "base": {"sha": base, "ref": "main", "repo": {"full_name": REPOSITORY}},
    }
    event = folder / "event.json"
    event.write_text(json.dumps({"number": number, "pull_request": {"number": number, **sides}}))
    return {
        "GITHUB_ACTIONS": "true",
        "GITHUB_EVENT_NAME": "pull_request",
        "GITHUB_EVENT_PATH": str(event),
        "GITHUB_REPOSITORY": REPOSITORY,
        "GITHUB_SHA": "9" * 40,
        "GITHUB_BASE_REF": "main",
        "GITHUB_STEP_SUMMARY": str(folder / "summary.md"),
    }


class Repository:
    def __init__(self, folder):
        self.folder, self._commits = folder, 0
        folder.mkdir(exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments):
        author = ["-c", "user.name=t", "-c", "user.email=t@example.com", "-c", "commit.gpgsign=0"]
        dated = os.environ | {"GIT_COMMITTER_DATE": f"2025-03-01T00:{self._commits:02}:00Z"}
        command = ["git", "-C", self.folder, *author, *arguments]
        return subprocess.check_output(command, text=True, env=dated).strip()

    def commit(self):
        self._commits += 1
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", str(self._commits))
        return self.git("rev-parse", "HEAD")
