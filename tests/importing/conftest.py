"""Helpers for tests of import and export. Every time in these tests is made up."""

import pytest

WHERE = ("--commit", "abc1234", "--device", "MI300X")


@pytest.fixture
def write(tmp_path):
    """Files go into a folder whose own names tell nothing."""

    def write(name, content):
        path = tmp_path / "a" / "b" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(cli):
    """Imports for one commit and device, and gives the report of each file."""

    def load(*arguments, status=0):
        return cli("import", *WHERE, *arguments, "--format", "json", status=status).json()

    return load


@pytest.fixture
def stored(cli):
    def read(*arguments):
        rows = cli("export", "--format", "json", *arguments).json()
        return [row | {"store_data": None} for row in rows]

    return read
