"""Which files a folder or a glob stands for."""

from pathlib import Path

import pytest

from tickwork import BadInput
from tickwork.common import folders

FILES = ["a.pdf", "b.txt", "in/c.pdf", "in/deep/d.pdf", "[old]/e.pdf"]
NEVER = [".a.pdf", "~$a.pdf", "a.pdf.part", "a.pdf.CRDOWNLOAD", "b.txt~", ".git/f.pdf"]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (".", "ab"),
        ("in", "c"),
        ("in/../*.txt", "b"),
        ("*.pdf", "a"),
        ("*/*.pdf", "ce"),
        ("**/*.pdf", "acde"),
        ("in/**", "cd"),
        ("[old]", "e"),
    ],
)
def test_listing_has_the_finished_files_that_match(tmp_path, source, names):
    for name in FILES + NEVER:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/deep/up").symlink_to(tmp_path)
    found = folders.files(source, str(tmp_path))
    assert sorted(Path(each.name).stem for each in found) == list(names)
    assert not any(".." in each.path for each in found)
    assert all(Path(each.path).is_relative_to(folders.split(source, str(tmp_path))[0]) for each in found)


def test_folder_that_is_missing_does_not_pass_for_an_empty_one(tmp_path):
    with pytest.raises(BadInput, match="scans cannot be listed: No such file"):
        folders.files("scans/*.pdf", str(tmp_path))
