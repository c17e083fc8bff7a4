"""Copies of an alert."""

from dataclasses import replace

import pytest

from kernwatch.model.alert import Alert, with_fields


def test_with_fields_is_replace():
    alert = Alert(id="a", title="slower", evidence=["seen"])
    assert with_fields(alert, id="b", ratio=2.0) == replace(alert, id="b", ratio=2.0)
    assert alert == Alert(id="a", title="slower", evidence=["seen"])
    with pytest.raises(TypeError, match="no titel"):
        with_fields(alert, titel="faster")
