import pytest

from mlaquant.formats.registry import REST_FORMATS, labelled_scheme, named_scheme, weight_only_schemes
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT
from mlaquant.utils.errors import InputError


def test_a_label_gives_its_scheme_back():
    rest = [format.scheme(layout) for format in REST_FORMATS.values() for layout in (MODELOPT, COMPRESSED_TENSORS)]
    schemes = [*weight_only_schemes(), named_scheme("nvfp4"), *rest]
    assert [labelled_scheme(x.label, x.layout) for x in schemes] == schemes
    assert {"nvfp4a16", "nvfp4", "int4-g32", "int4-g128", "fp8", "bf16"} <= {x.label for x in schemes}
    assert labelled_scheme("int4").label == "int4-g32"


@pytest.mark.parametrize("label", ["int4-g16", "nvfp4-g16", "int9", ""])
def test_an_unknown_label_is_refused(label):
    with pytest.raises(InputError, match="names no format"):
        labelled_scheme(label)


def test_a_layout_that_lacks_the_format_is_refused():
    with pytest.raises(InputError, match="Use --layout compressed-tensors"):
        labelled_scheme("int4-g64", MODELOPT)
