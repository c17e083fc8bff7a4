"""These tests see only what a user sees, so they import no private module of kernwatch."""

import pytest

from promises.recording import import_sample


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A store of the sample's runs. A test that would change it takes a copy."""
    return import_sample(tmp_path_factory.mktemp("sample"))
