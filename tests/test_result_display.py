import pickle
from html.parser import HTMLParser

import numpy as np
import pytest
import tifffile
from commands import get_sample

import drmime


def list_tags(page):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def result(directory):
    tifffile.imwrite(directory / "<b>.tif", get_sample().fixed[::2, ::2])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        return drmime.register("<b>.tif", get_sample().moving[::2, ::2], "fast", "cpu")


def test_report_is_isolated_in_a_frame(result):
    ((tag, attributes),) = list_tags(result._repr_html_())
    assert tag == "iframe"
    assert "allow-same-origin" not in attributes["sandbox"]
    assert result.reason[1:] in attributes["srcdoc"]


def test_pickled_result_needs_its_files_only_for_the_report(result, directory):
    data, points = pickle.dumps(result), [[10.0, 20.0], [80.0, 55.5]]
    assert pickle.loads(data)._repr_html_() == result._repr_html_()
    (directory / "<b>.tif").unlink()
    copy = pickle.loads(data)
    np.testing.assert_array_equal(copy.transform.to_fixed(points), result.transform.to_fixed(points))
    assert (copy.verdict, copy.reason) == (result.verdict, result.reason)
    assert "&lt;b&gt;.tif: was removed" in copy._repr_html_()
