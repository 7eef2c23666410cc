import re
import subprocess
import sys
import zipfile

import nbclient
import nbformat
import pytest

import optax_rprop
from benchmarks.reporting import pages
from tests.helpers import ROOT

pytestmark = pytest.mark.integration
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_code_blocks_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "orbax" in BLOCKS[name]:  # a new process saves, and this one resumes
        subprocess.run([sys.executable, "-c", BLOCKS[name]], check=True)
    exec(BLOCKS[name], {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_show_the_stored_results_and_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    assert pages.fill(text) == text, "run `python -m benchmarks report`"
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_run_at_reduced_size(path, monkeypatch, tmp_path):
    monkeypatch.setenv("PROBEN1_DIR", str(tmp_path))  # they must also end without the data
    monkeypatch.delenv("MPLBACKEND")
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        cell.source = re.sub(r"= \S+  #.*for a quick look: (\S+)", r"= \1", cell.source)
    nbclient.execute(notebook, cwd=path.parent)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"- (\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert {*listed, "baselines"} == set(optax_rprop.__all__)


def test_the_release_has_one_version():
    assert f"\nversion: {optax_rprop.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"\n## {optax_rprop.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_the_wheel_is_typed_light_and_works_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "optax_rprop/py.typed" in names
    assert all(name.startswith("optax_rprop") for name in names)
    program = f"""
import sys, jax, optax
settings = dict(jax.config.values)
sys.path.insert(0, {str(wheel)!r})
import optax_rprop
assert ".whl" in optax_rprop.__file__ and settings == dict(jax.config.values)
assert not {{"flax", "matplotlib", "scipy.optimize"}} & set(sys.modules)
assert optax_rprop.minimize(lambda x: (x - 1) ** 2, 0.0, optax_rprop.irprop_plus()).converged
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
