import json

import pytest

from helpers.publish.site.build import MANIFEST, check_destination, install
from helpers.runtime.errors import InputError

OWN = {".git/HEAD": "ref", "CNAME": "example.org", "chapters/notes.txt": "n", "talk/a.html": "t"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): path.read_text() for path in files}
    return {name: text for name, text in found.items() if name not in (MANIFEST, ".nojekyll")}


@pytest.mark.parametrize("marker", ["listed", "empty"])
def test_a_rebuild_replaces_its_own_files_and_no_others(tmp_path, marker):
    out = write(tmp_path / "out", {".git/HEAD": "ref", "CNAME": "example.org"})
    check_destination(out)
    first = {"index.html": "1", "chapters/gone.html": "1", "_static/old/a.js": "1"}
    install(write(tmp_path / "first", first), out)
    write(out, OWN | ({MANIFEST: ""} if marker == "empty" else {}))
    second = {"index.html": "2", "chapters/new.html": "2", "_static/b.js": "2"}
    check_destination(out)
    install(write(tmp_path / "second", second), out)
    assert contents(out) == OWN | second and not (out / "_static/old").exists()


def test_a_file_of_ones_own_is_never_overwritten(tmp_path):
    check_destination(out := tmp_path / "out")
    install(write(tmp_path / "first", {"index.html": "1"}), out)
    write(out, {"about.html": "mine"})
    with pytest.raises(InputError, match=r"about\.html is not from a build"):
        install(write(tmp_path / "second", {"index.html": "2", "about.html": "2"}), out)
    assert contents(out) == {"index.html": "1", "about.html": "mine"}


def test_the_list_cannot_reach_outside_the_folder_and_must_be_readable(tmp_path):
    write(tmp_path, {"beside.txt": "x"})
    out = write(tmp_path / "out", {MANIFEST: json.dumps({"format": 1, "files": ["../beside.txt"]})})
    install(write(tmp_path / "html", {"index.html": "1"}), out)
    assert (tmp_path / "beside.txt").exists()
    for text in ("{", '{"format": 2, "files": []}', "[]"):
        with pytest.raises(InputError, match="damaged, or from a later release"):
            check_destination(write(out, {MANIFEST: text}))
