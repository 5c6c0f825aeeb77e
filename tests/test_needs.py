import pytest

from helpers.chapter import claim, equals, needs, start

AMPLE = ("RTX 4090", (8, 9))


def test_a_card_without_bfloat16_gives_not_run_with_the_reason(card, shown):
    card("Tesla T4", (7, 5))
    assert start(triton=True) == "cpu"
    claim("x", "S.", lambda: 1 / 0, equals(1), needs=needs.gpu())
    (started, _), (claimed, stored) = shown
    assert stored["casebook"]["claim"]["status"] == "not run"
    for output in (started, claimed):
        assert "bfloat16" in output["text/plain"] and "Tesla T4 has 7.5" in output["text/plain"]
    with pytest.raises(RuntimeError, match="device=cuda needs a GPU with bfloat16"):
        start("cuda", triton=True)
    assert start() == "cuda" and needs.gpu()  # a notebook without Triton still takes it


def test_triton_needs_a_c_compiler_but_not_cudas(card, shown, monkeypatch):
    card(*AMPLE)
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name if name == "gcc" else None)
    assert start(triton=True) == "cuda"
    monkeypatch.setattr("shutil.which", lambda name: None)
    assert start(triton=True) == "cpu" and "gcc" in needs.gpu().name


@pytest.mark.parametrize(
    ("state", "free"),
    [
        ({}, 24),
        ({"gib": 80, "cap": 0.275}, 22),
        ({"others_gib": 5}, 19),
        ({"gib": 80, "cap": 0.25, "held_gib": 15}, 5),
        ({"gib": 80, "cap": 0.5, "others_gib": 70, "held_gib": 4}, 6),
    ],
)
def test_free_memory_allows_for_a_cap_and_for_other_programs(card, shown, state, free):
    card(*AMPLE, **state)
    assert start(gpu_gib=free - 0.01) == "cuda" and needs.gpu_memory(free - 0.01)
    assert f"there are {free:.1f}" in needs.gpu_memory(free + 0.01).name
    assert start(gpu_gib=free + 1) == "cpu" and f"{free + 1} GiB" in needs.gpu().name


def test_a_run_on_the_cpu_has_no_gpu_memory(card, shown):
    card(*AMPLE)
    start("cpu")
    assert not needs.gpu() and not needs.gpu_memory(0.1)


def test_a_package_must_import_and_not_only_be_installed(tmp_path, monkeypatch):
    (tmp_path / "half_there.py").write_text("import its_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    assert needs.package("einops") and not needs.package("no-such-package")
    broken = needs.package("einops", "half_there")
    assert not broken and "No module named 'its_dependency'" in broken.name
