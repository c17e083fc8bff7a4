# IREE's newest nightly on an MI300, every night. The runner has kernwatch in /srv/kernwatch, after
# `make install`, and keeps its store there. Its GitHub runner is 2.327.1 or later.
name: kernwatch nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

concurrency:
  group: kernwatch-nightly

env:
  SELECTION: --suite nightly --gpus 3-7
  NIGHTLIES: https://iree.dev/pip-release-links.html
  BUCKET: ${{ vars.KERNWATCH_BUCKET }}
  KERNWATCH_URL: ${{ vars.KERNWATCH_URL }}

jobs:
  night:
    runs-on: [self-hosted, linux, mi300]
    timeout-minutes: 420
    steps:
      - run: echo /srv/kernwatch/.venv/bin >> "$GITHUB_PATH"

      # With `exec`, the signal of a cancelled workflow reaches kernwatch, which keeps what it has.
      - name: Collect, confirm, publish and notify
        env:
          KERNWATCH_WEBHOOK: ${{ secrets.KERNWATCH_WEBHOOK }}
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          read -ra selection <<< "$SELECTION"
          exec kernwatch collect "${selection[@]}" --update-iree --find-links "$NIGHTLIES" \
            --time-budget 6h --publish "$BUCKET" --notify --output "$RUNNER_TEMP/run.jsonl"

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: kernwatch-run
          path: ${{ runner.temp }}/run.jsonl
