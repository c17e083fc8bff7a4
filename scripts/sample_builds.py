"""Makes data/sample/builds.zip: both sides of the worst kernels of the sample's alerts.

    python scripts/sample_builds.py FOLDER

FOLDER serves as the cache. It gets each IREE release of the sample, and can be deleted afterwards.
"""

import json
import os
import shlex
import subprocess
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernwatch.alerts.listing import alert_kernels, list_alerts
from kernwatch.backends.iree.compiler import launches
from kernwatch.formats.runfile import read_run_file
from kernwatch.history.code import alert_change
from kernwatch.history.runs import Scope
from kernwatch.model.metric import TIME
from kernwatch.model.run import Measurement, StoredResult
from kernwatch.runner import toolchains
from kernwatch.runner.build.artifacts import find_artifacts
from kernwatch.runner.build.sample import ARCHIVE, SampleBuild, build_key
from kernwatch.runner.releases import Release, release_of
from kernwatch.settings import Settings
from kernwatch.workflows.diff import has_code
from kernwatch.workflows.importing import sample_store

# Of each slowdown or failure on a GPU. Any other alert gets one.
KERNELS = 3


def wanted() -> Iterator[StoredResult]:
    store, settings = sample_store(), Settings()
    for alert in list_alerts(store, Scope(), settings=settings):
        if alert.cause == "code":
            rows = alert_kernels(store, [alert], settings=settings)
            is_main = alert.kind in ("regression", "failure") and alert.metric == TIME.name
            for _, row in rows.head(KERNELS if is_main else 1).iterrows():
                if has_code(change := alert_change(store, alert, row)):
                    yield from (change.base, change.head)


def build(
    release: Release, target: str, results: list[Measurement], folder: Path
) -> dict[str, Measurement]:
    """`results` are of one variant. The new ones are by `build_key`."""
    output = folder / "built.jsonl"
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "kernwatch", "backfill", str(release), "--again"]
    command += ["--target", target, "--backend", "iree", "--variant", results[0].variant]
    command += [f"--problem={name}" for name in {own.problem for own in results}]
    # Some of these builds are to fail, so the exit status says nothing.
    subprocess.run([*command, f"--db={folder / 'scratch.duckdb'}", f"--output={output}"])
    return {
        build_key(own, target): own for run in read_run_file(output) for own in run.measurements
    }


def packed(release: Release, target: str, result: Measurement) -> SampleBuild:
    files, grids = find_artifacts(result, target), None
    assert files.source and files.compile_command, f"{result.key}: {result.reason}"
    if files.assembly:
        # The cache does not keep them.
        own = toolchains.find(release.toolchain_name)
        compiler = Path(own.python if own else sys.executable).with_name("iree-compile")
        flags = shlex.split(files.compile_command)[2:-3]
        command = [str(compiler), "-", *flags, "--compile-to=hal", "--mlir-disable-threading"]
        done = subprocess.run(
            command, input=files.source, text=True, capture_output=True, check=True
        )
        grids = launches(done.stdout)
    return SampleBuild(files.source, files.compile_command, files.assembly, grids)


def main(folder: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder)
    groups: dict[tuple[Release, str, str], dict[str, Measurement]] = defaultdict(dict)
    for side in wanted():
        release, target = release_of(side.result.toolchain, "iree"), str(side.target)
        assert release
        groups[release, target, side.result.variant][build_key(side.result, target)] = side.result
    problems: dict[str, dict[str, object]] = defaultdict(dict)
    for (release, target, _), results in sorted(groups.items()):
        built = build(release, target, list(results.values()), folder)
        for key, result in results.items():
            if key in built:
                problems[result.problem][key] = packed(release, target, built[key])._asdict()
            else:
                print(f"Left out {result.key} of {release} for {target}: its hashes differ now.")
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        for problem, builds in sorted(problems.items()):
            # A ZipInfo has a fixed date, so equal builds make an equal file.
            text = json.dumps(builds, sort_keys=True)
            archive.writestr(zipfile.ZipInfo(problem), text, zipfile.ZIP_LZMA)
    print(f"Wrote {sum(map(len, problems.values()))} builds, {ARCHIVE.stat().st_size:,} bytes.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
