import json

import numpy as np
import pytest
import tifffile
from commands import drmime
from known_transforms import make_transform, texture


@pytest.mark.parametrize("factor", [1e4, 1e300])
def test_velocities_that_cannot_be_integrated_are_refused_in_one_line(tmp_path, factor):
    image, start = tmp_path / "image.tif", tmp_path / "start.json"
    tifffile.imwrite(image, texture((64, 64)))
    make_transform((64, 64), (64, 64), bend=1).save(start)
    document = json.loads(start.read_text())
    document["deformation"]["corners"] = (np.array(document["deformation"]["corners"]) * factor).tolist()
    start.write_text(json.dumps(document))
    outcome = drmime("register", image, image, "--start", start, "-o", tmp_path / "result")
    (line,) = outcome.stderr.splitlines()
    assert outcome.exit_code == 1 and "start.json: is damaged" in line and "velocities" in line
