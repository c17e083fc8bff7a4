"""Which files are copied with a kernel file, and so count as its code."""

import pytest

from kernel_project import write
from kernwatch.formats.kernel_files import read_kernel_file

PROJECT = [
    *("bench/tiles_8.json", "bench/tiles_16.json", "bench/.tiles_1.json", "bench/notes.txt"),
    *("bench/configs/E=8,N=64.json", "bench/configs/.token", "bench/_impl.py"),
    *("mylib/__init__.py", "mylib/ops.py", "src/other/__init__.py", "secrets.json"),
]
HERE = "Path(__file__).parent"
TILES = {"tiles_8.json", "tiles_16.json"}


@pytest.mark.parametrize(
    ("code", "copied"),
    [
        (f"{HERE} / 'notes.txt'", {"notes.txt"}),
        (f"{HERE} / f'tiles_{{n}}.json'", TILES),
        (f"{HERE} / ('tiles_' + str(n) + '.json')", TILES),
        (f"{HERE} / ('tiles_%d.json' % n)", TILES),
        (f"{HERE} / 'tiles_{{}}.json'.format(n)", TILES),
        (f"{HERE}.glob('*.json')", TILES),
        (f"{HERE} / 'configs' / name", {"configs/E=8,N=64.json"}),
        ("importlib.import_module('_impl')", {"_impl.py"}),
        (
            f"sys.path.insert(0, str({HERE}.parent)); import mylib.ops",
            {"mylib/__init__.py", "mylib/ops.py"},
        ),
        (f"sys.path.append({HERE}.parent / 'src'); import other", {"other/__init__.py"}),
        ("import mylib; print('configs', f'tiles_{n}.json')", set()),
        (f"{HERE} / '../secrets.json', f'../{{n}}.json', f'{{a}}.{{b}}', '*', '/', a + b", set()),
    ],
)
def test_what_a_file_can_reach_is_copied_and_nothing_else(tmp_path, code, copied):
    write(tmp_path, dict.fromkeys(PROJECT, "") | {"bench/kernel.py": code})
    read = read_kernel_file(tmp_path / "bench/kernel.py")
    assert (read.fault, set(read.file.files)) == (None, {"kernel.py", *copied})
