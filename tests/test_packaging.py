import os
import subprocess
import sys
import zipfile

from tests.support import ROOT, run


def test_a_wheel_built_from_the_sdist_carries_its_data(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall("site")
    environment = dict(os.environ, PYTHONPATH=str(tmp_path / "site"))
    where = "from gputop.bundled import bundled; print(bundled('catalog'))"
    assert subprocess.check_output([sys.executable, "-c", where], env=environment, text=True).startswith(str(tmp_path))
    assert "SIMULATED" in run("--demo", env=environment).stdout
    assert "h100-sxm5-80gb" in run("catalog", env=environment).stdout
    assert (tmp_path / "site/gputop/screens/gputop.tcss").is_file()
