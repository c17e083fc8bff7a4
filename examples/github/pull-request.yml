# Times the kernels whose code a pull request changes, on the runner and store of nightly.yml.
# It runs the pull request's code there: have GitHub require approval for outside contributors.
name: kernwatch

on:
  pull_request:

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: kernwatch-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  # What pip builds the compiler under test from.
  PACKAGES: ./compiler ./runtime
  SELECTION: --suite nightly --gpus 3-7
  BUCKET: ${{ vars.KERNWATCH_BUCKET }}
  KERNWATCH_URL: ${{ vars.KERNWATCH_URL }}

jobs:
  kernels:
    runs-on: [self-hosted, linux, mi300]
    timeout-minutes: 180
    steps:
      - run: echo /srv/kernwatch/.venv/bin >> "$GITHUB_PATH"

      - uses: actions/checkout@v4
        with:
          # The head itself, with the history that finds its merge base.
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          submodules: true
          persist-credentials: false

      - name: Build the compiler
        run: |
          read -ra packages <<< "$PACKAGES"
          kernwatch toolchain create pull-request "${packages[@]}"

      - name: Time what changed
        id: collect
        run: |
          read -ra selection <<< "$SELECTION"
          exec kernwatch collect "${selection[@]}" --toolchain iree=pull-request \
            --changed-since "$GITHUB_BASE_REF" --output "$RUNNER_TEMP/run.jsonl"

      # For a dashboard on another machine. A fork has no secrets.
      - name: Publish
        if: github.event.pull_request.head.repo.full_name == github.repository
        continue-on-error: true
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
          HEAD: ${{ github.event.pull_request.head.sha }}
        run: kernwatch publish "$BUCKET" --commit "$HEAD"

      - name: Comment
        if: ${{ !cancelled() && steps.collect.outcome != 'skipped' }}
        continue-on-error: true
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: kernwatch comment --key mi300

      - name: Gate
        run: kernwatch compare --fail-on-regression

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kernwatch-run
          path: ${{ runner.temp }}/run.jsonl
