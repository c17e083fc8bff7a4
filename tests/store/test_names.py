"""DuckDB names a database after its file, and the store's own SQL has names too."""

import pytest

from kernwatch.store.database import Store
from released import HISTORY, require_rows


@pytest.mark.parametrize("name", ["old", "results"])
def test_a_store_of_any_name_is_migrated_and_written(released, cli, name):
    path = released.rename(released.with_stem(name))
    released.with_suffix(".runs").rename(path.with_suffix(".runs"))
    assert "Upgraded the store" in cli("runs", "--db", path).err
    require_rows(Store(path), HISTORY, ["all_measurements"])
    run = cli("runs", "--db", path, "--format", "json").json()[-1]["run"]
    cli("hide", run, "--db", path, "--reason", "a hot card")
    cli("backup", path.parent / "backups" / path.name, "--db", path)
    cli("restore", path.parent / "backups", "--db", path)
