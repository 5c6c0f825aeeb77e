import io
import tarfile

import pytest

from helpers.publish.project import extract


@pytest.fixture(params=["as installed", "with no filter"])
def unpack(request, monkeypatch, tmp_path):
    if request.param == "with no filter":
        monkeypatch.delattr(tarfile, "data_filter", raising=False)

    def unpack(*names):
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            for name in names:
                member = tarfile.TarInfo(name)
                member.size = 2
                archive.addfile(member, io.BytesIO(b"hi"))
        with tarfile.open(tmp_path / "a.tar") as archive:
            extract(archive, archive, str(tmp_path / "out"))

    return unpack


def test_files_are_unpacked_into_their_folders(unpack, tmp_path):
    unpack("top/a", "top/deep/b")
    assert [(tmp_path / "out/top" / name).read_text() for name in ("a", "deep/b")] == ["hi"] * 2


def test_a_name_that_leads_out_of_the_folder_is_refused(unpack, tmp_path):
    with pytest.raises(tarfile.TarError, match="outside"):
        unpack("top/../../stray")
    assert not (tmp_path / "stray").exists()
