"""What a release wrote opens, whole, in every later one. Mend the code, never the fixtures."""

import shutil

import pytest

from kernwatch.alerts.listing import get_alert
from kernwatch.formats.runfile import read_run_file
from kernwatch.settings import load_settings
from kernwatch.store.check import check_store
from kernwatch.store.database import Store
from kernwatch.store.ingest import ingest
from kernwatch.store.rebuild import rebuild_store
from released import FIXTURES, require_rows

OF_RUN_FILES = ("all_measurements", "parts", "checkpoints", "peaks", "ancestry")


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format*")))
def folder(request):
    return FIXTURES / request.param


def test_a_store_opens_and_its_journal_alone_rebuilds_it(folder, db):
    shutil.unpack_archive(folder / "store.zip", db.parent)
    store = Store(db)
    (note,) = require_rows(store, folder)["triage"]
    assert check_store(store).findings == []

    shutil.unpack_archive(folder / "store.zip", db.parent)
    db.unlink()
    assert rebuild_store(store).losses == []
    require_rows(store, folder)
    alert = get_alert(store, note["alert"], settings=load_settings())
    assert (alert.kind, alert.state) == ("regression", "acknowledged")


def test_a_run_file_is_read(folder, db):
    ingest(Store(db), read_run_file(folder / "runs.jsonl.gz"))
    require_rows(Store(db), folder, OF_RUN_FILES)
