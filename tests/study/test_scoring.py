from types import SimpleNamespace

import pytest

from ctxviolence.masking.variant import PAPER_VARIANT
from ctxviolence.study.scoring import _should_compare


def make_embeddings(sigma, tracker):
    name = f"i3d+{tracker}" if tracker else "i3d"
    return SimpleNamespace(
        sigma=sigma, variant=PAPER_VARIANT, recipe=None, backbone_name="i3d", name=name
    )


@pytest.mark.parametrize(
    ("sigma", "tracker", "expected"),
    [(None, None, True), (0.5, "nano", True), (0, "siamrpn", True), (0.5, "siamrpn", False)],
)
def test_paired_test_requires_one_differing_factor(sigma, tracker, expected):
    assert _should_compare(make_embeddings(0, "nano"), make_embeddings(sigma, tracker)) == expected
