# Times the kernels whose code or runtime a pull request changes, on nightly.yml's runner and store.
# A fork's pull request is refused on one of GitHub's runners, and timed only in the merge queue.
# Have GitHub require approval for all outside contributors too: a fork can edit this file.
# Give this job no secret: the pull request's build could read it.
name: kernwatch

on:
  pull_request:
  merge_group:

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: kernwatch-${{ github.ref }}
  cancel-in-progress: true

env:
  # What pip builds the compiler under test from.
  PACKAGES: ./compiler ./runtime
  # pip builds IREE without these. For NVIDIA, set IREE_TARGET_BACKEND_CUDA and IREE_HAL_DRIVER_CUDA.
  IREE_TARGET_BACKEND_ROCM: "ON"
  IREE_HAL_DRIVER_HIP: "ON"
  HEAD: ${{ github.event.pull_request.head.sha || github.event.merge_group.head_sha }}
  BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
  SELECTION: --suite nightly --gpus 3-7
  KERNWATCH_URL: ${{ vars.KERNWATCH_URL }}

jobs:
  kernels:
    # GitHub counts a skipped check as passed. So uncomment this only if a merge queue is required,
    # and requires this check: it lets a fork's pull request into the queue, to be timed there.
    # if: github.event_name == 'merge_group' || github.event.pull_request.head.repo.full_name == github.repository
    runs-on: >-
      ${{ (github.event_name == 'merge_group'
      || github.event.pull_request.head.repo.full_name == github.repository)
      && fromJSON('["self-hosted", "linux", "mi300"]') || 'ubuntu-latest' }}
    timeout-minutes: 180
    steps:
      - name: Refuse a fork
        if: >-
          github.event_name != 'merge_group'
          && github.event.pull_request.head.repo.full_name != github.repository
        run: |
          echo "::error::Not timed: a fork's code does not run on the GPU runner. After review," \
            "a maintainer can push it to a branch of this repository."
          exit 1

      - run: echo /srv/kernwatch/.venv/bin >> "$GITHUB_PATH"

      - uses: actions/checkout@v7
        with:
          # The head itself, with the history that finds its merge base.
          ref: ${{ env.HEAD }}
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
            --changed-since "$BASE" --output "$RUNNER_TEMP/run.jsonl"

      - name: Comment
        if: ${{ !cancelled() && steps.collect.outcome != 'skipped' }}
        continue-on-error: true
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: kernwatch comment --key mi300

      - name: Gate
        run: kernwatch compare --fail-on-regression

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: kernwatch-run
          path: ${{ runner.temp }}/run.jsonl
