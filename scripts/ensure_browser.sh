#!/usr/bin/env bash
# The page tests need Chromium: the one on PATH, else Debian's. Elsewhere, `make test` goes on to
# fetch Playwright's own. The tests prefer the headless shell, which needs less CPU time.
set -euo pipefail

if ! command -v chromium >/dev/null && [ "$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release
then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        chromium chromium-headless-shell fonts-liberation >/dev/null
fi
