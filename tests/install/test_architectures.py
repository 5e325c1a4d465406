import pytest

from tests.builds import ROOT, run


def choose(tmp_path, requested):
    script = tmp_path / "choose.cmake"
    script.write_text(f"""
        cmake_minimum_required(VERSION 3.24)
        include({ROOT}/cmake/architectures.cmake)
        choose_architectures("70;75;80;86;120;90" "{requested}" chosen)
        message("${{chosen}}")
    """)
    return run(["cmake", "-P", script], check=False).stdout.strip()


@pytest.mark.parametrize(
    ("requested", "chosen"),
    [
        ("", "75-real;80-real;86-real;90-real;120-real;120-virtual"),
        ("8.0;9.0+PTX", "80-real;90-real;90-virtual"),
        (" 8.0 9.0a, 12.0+ptx", "80-real;90-real;120-real;120-virtual"),
        ("Ampere;8.6", "80-real;86-real;86-virtual"),
        ("5.2;7.5", "75-real"),
    ],
)
def test_torch_cuda_arch_list_as_people_type_it(tmp_path, requested, chosen):
    assert choose(tmp_path, requested).splitlines()[-1] == chosen


@pytest.mark.parametrize(("requested", "words"), [("sm_80", "not like 8.6"), ("5.2", "none of")])
def test_list_that_cannot_be_built_is_refused(tmp_path, requested, words):
    assert words in " ".join(choose(tmp_path, requested).split())
