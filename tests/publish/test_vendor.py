"""The scripts that a site carries, with npm and without."""

import io
import tarfile
from pathlib import Path

from helpers.publish.site import vendor
from helpers.runtime.process import Ended


def test_each_script_comes_with_its_licence_and_nothing_else(tmp_path, monkeypatch):
    packed = {
        vendor.SCRIPTS["widgets"].package: ["dist/embed.js"],  # as published, with no licence
        vendor.SCRIPTS["maths"].package: ["es5/tex-svg-full.js", "LICENSE"],
        vendor.SCRIPTS["search"].package: ["dist/umd/index.js", "LICENSE.txt"],
    }

    def npm_pack(command, timeout, cwd):
        with tarfile.open(Path(cwd, "packed.tgz"), "w:gz") as archive:
            for name in [*packed[command[-1]], "README.md"]:
                archive.addfile(tarfile.TarInfo(f"package/{name}"), io.BytesIO())
        return Ended(0, "", "")

    monkeypatch.setattr(vendor, "run_captured", npm_pack)
    static = tmp_path / "static"
    settings = vendor.settings(tmp_path / "cache", static)
    assert (static / settings["search_library"]).is_file()
    assert {path.parent.name for path in static.glob("*/LICENSE*")} == set(vendor.SCRIPTS)
    assert "Redistribution and use" in (static / "widgets/LICENSE").read_text()
    assert list(static.rglob("README.md")) == []


def test_without_npm_search_needs_no_cdn(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    settings = vendor.settings(tmp_path / "cache", tmp_path / "static")
    assert settings["search_library"] == ""
    assert settings["mathjax_path"].startswith("https://")
    assert "search will not correct typos" in capsys.readouterr().out
