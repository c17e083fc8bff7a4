# With no GPU: builds the kernels for the MI300 with a pull request's compiler and with its merge
# base's, and fails if one stops building, gains spills or loses its matrix instructions.
name: kernwatch code check

on:
  pull_request:
  merge_group:

permissions:
  contents: read
  pull-requests: write

concurrency:
  group: kernwatch-code-${{ github.ref }}
  cancel-in-progress: true

env:
  # The git URL of your copy of the tracker. Write it here: a fork's workflow gets no `vars`.
  SOURCE: https://git.example.com/kernwatch.git
  # What pip builds the compiler under test from.
  PACKAGES: ./compiler
  # pip builds IREE without this. For NVIDIA, set IREE_TARGET_BACKEND_CUDA.
  IREE_TARGET_BACKEND_ROCM: "ON"
  HEAD: ${{ github.event.pull_request.head.sha || github.event.merge_group.head_sha }}
  BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
  SELECTION: --suite iree-kernel-benchmark --backend iree
  # This store ends with the job, so the comment has no dashboard to link to.
  KERNWATCH_URL: none

jobs:
  code:
    # Building IREE takes over half of the six hours that a job may have on these 4 cores. For a
    # private repository, which gets 2, or a change of LLVM, name a larger runner of GitHub's.
    # This builds forks' code, so never name a self-hosted one.
    runs-on: ubuntu-latest
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ env.HEAD }}
          fetch-depth: 0
          submodules: true
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"

      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "git+$SOURCE"

      - name: Build both sides
        run: |
          read -ra packages <<< "$PACKAGES"
          read -ra selection <<< "$SELECTION"
          for commit in "$(git merge-base "$BASE" "$HEAD")" "$HEAD"; do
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
          kernwatch compare --fail-on-regression

      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: kernwatch-code
          path: ${{ runner.temp }}/kernels.csv
