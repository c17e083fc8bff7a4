# With no GPU: builds the kernels for the MI300 with a pull request's compiler and with its merge
# base's, and fails if one stops building, gains spills or loses its matrix instructions.
name: kernwatch code check

on:
  pull_request:

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: kernwatch-code-${{ github.event.pull_request.number }}
  cancel-in-progress: true

env:
  # What pip builds the compiler under test from.
  PACKAGES: ./compiler
  SELECTION: --suite iree-kernel-benchmark --backend iree
  # This store ends with the job, so the comment has no dashboard to link to.
  KERNWATCH_URL: none

jobs:
  code:
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          fetch-depth: 0
          submodules: true
          persist-credentials: false

      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Install
        env:
          # The git URL of your copy of the tracker.
          SOURCE: ${{ vars.KERNWATCH_GIT_URL }}
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "git+$SOURCE"

      - name: Build both sides
        run: |
          read -ra packages <<< "$PACKAGES"
          read -ra selection <<< "$SELECTION"
          head=$(git rev-parse HEAD)
          for commit in "$(git merge-base "origin/$GITHUB_BASE_REF" HEAD)" "$head"; do
            git checkout --quiet --recurse-submodules "$commit"
            kernwatch toolchain create "$commit" "${packages[@]}"
            kernwatch build --target gfx942 "${selection[@]}" --commit "$commit" \
              --toolchain "iree=$commit"
          done

      - name: Comment
        continue-on-error: true
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: kernwatch comment --key gfx942-code

      - name: Gate
        run: |
          kernwatch compare --format csv > "$RUNNER_TEMP/kernels.csv"
          kernwatch compare --fail-on-regression --fail-on-no-baseline

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: kernwatch-code
          path: ${{ runner.temp }}/kernels.csv
