"""The offsets of the typed parts in a stored embedding of the camera preset."""

import numpy as np

from ctxviolence.backbones.camera.layout import (
    I3dOutput,
    PrefilterFeatures,
    XClipOutput,
    select_region,
)

EMBEDDING = np.arange(12826, dtype=np.float32)


def test_parts_have_their_stored_offsets():
    i3d, xclip, prefilter = (
        part.unpack(EMBEDDING) for part in (I3dOutput, XClipOutput, PrefilterFeatures)
    )
    assert (i3d.features[:, 0].tolist(), i3d.fps) == ([0, 2688, 5376], 8064)
    assert [rows.flat[0] for rows in xclip] == [8065, 8577, 8578, 8582]
    assert [values.flat[0] for values in prefilter] == [9625, 12313, 12825]
    assert np.array_equal(np.concatenate([i3d.pack(), xclip.pack(), prefilter.pack()]), EMBEDDING)


def test_select_region_repeats_one_row_and_keeps_the_rest():
    selected = select_region(EMBEDDING, 1)
    assert I3dOutput.unpack(selected).features[:, 0].tolist() == [2688] * 3
    assert XClipOutput.unpack(selected).boxes[:, 0].tolist() == [9098] * 3
    assert np.array_equal(selected[9625:], EMBEDDING[9625:])
    assert np.array_equal(select_region(EMBEDDING[:8065], 1), selected[:8065])
