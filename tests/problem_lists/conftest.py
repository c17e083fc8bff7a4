"""Reads a text as a user's file."""

import pytest

from kernwatch.formats.problem_lists import read_problem_list
from kernwatch.model.workload import Step


@pytest.fixture
def read(tmp_path):
    def read(content, name="file", **step):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_problem_list(path, Step(**step))

    return read


@pytest.fixture
def calls(read):
    """The calls of each problem, by its id."""

    def calls(*arguments, **step):
        rows = read(*arguments, **step).rows
        ids = dict.fromkeys(row.problem.id for row in rows)
        return {own: sum(row.calls for row in rows if row.problem.id == own) for own in ids}

    return calls
