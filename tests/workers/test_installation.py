"""What counts as an upgrade, and which failures it excuses. `tests/real/test_upgrade.py` uses real installers."""

import os
import shutil

import pytest

from support.pool_suite import Driver
from tickwork.common.installation import Installation
from tickwork.workers.pool import pool


def install(site, name, version=1, requires=(), *, finished=True):
    uninstall(site, name)
    metadata = site / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (site / f"{name}.py").touch()
    (metadata / "METADATA").write_text("".join(f"Requires-Dist: {each}\n" for each in requires))
    (metadata / "RECORD").write_text(f"{name}.py,,\n")
    if finished:
        (metadata / "INSTALLER").touch()


def uninstall(site, name):
    for metadata in site.glob(f"{name}-*"):
        shutil.rmtree(metadata)


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    install(site, "tickwork", requires=["Direct.One>=1", 'absent; extra == "more"'])
    install(site, "direct_one", requires=["indirect", "tickwork"])
    install(site, "indirect")
    install(site, "unrelated")
    os.utime(site, (0, 0))  # A change within the same tick of the file system's clock would leave its time as it is.
    return site


@pytest.fixture
def installation(site, monkeypatch):
    installation = Installation([str(site)])
    monkeypatch.setattr(pool, "installed", installation)
    return installation


@pytest.mark.parametrize(
    ("name", "counts"),
    [("tickwork", True), ("indirect", True), ("unrelated", False), ("newcomer", False), ("absent", False)],
)
def test_only_tickwork_and_what_it_depends_on_count(site, installation, name, counts):
    assert not installation.changed(thorough=True)
    install(site, name, 2)
    assert installation.changed() == counts


def test_an_installation_is_whole_only_once_each_required_package_is_finished(site, installation):
    uninstall(site, "indirect")
    assert installation.missing() == "the package indirect"
    install(site, "indirect", 2, finished=False)
    assert installation.missing() == "a part of the package indirect"
    install(site, "indirect", 2)
    assert installation.missing() is None


def test_a_removal_that_has_only_begun_is_seen_after_a_failure(site, installation):
    (site / "tickwork.py").unlink()
    assert installation.changed(thorough=True)
    assert installation.missing() == str(site / "tickwork.py")


def test_an_upgrade_excuses_only_failures_of_tickworks_own_and_starts_no_worker(site, installation, tmp_path):
    with Driver(tmp_path, None) as driver:
        assert driver.finished(driver.start(1, agent="unknown")).failure.hold is None
        install(site, "tickwork", 2)
        assert driver.finished(driver.start(1, agent="unknown")).failure.hold
        assert driver.finished(driver.start(1, "exit 3", agent="shell")).failure.hold is None
        driver.pool.want_isolated()
        assert driver.workers() == 1


def test_workers_that_cannot_boot_during_an_upgrade_do_not_end_the_leader(site, installation, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(3)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Driver(tmp_path, None) as driver:
        driver.until(lambda: len(driver.events) == pool.BOOT_FAILURES)
        uninstall(site, "tickwork")
        driver.until(lambda: driver.pool.gone)
        assert not any(died.was_ready for died in driver.events)
