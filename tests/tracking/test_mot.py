import numpy as np
import pytest

from ctxviolence import DatasetError, Tracks, VideoError
from ctxviolence.datasets.loading import load_datasets
from ctxviolence.pipeline.custom_tracks import TrackDirectory
from ctxviolence.tracking.mot import read_mot
from ctxviolence.tracking.tracks import ROW_DTYPE
from ctxviolence.video.clip import Clip
from ctxviolence.video.frames import wrap_rgb_frames
from tests.footage import write_recording

VALID_TEXT = "1,1,11,21,30.5,40,0.9,-1,-1,-1\n2,1,12,21,30,40,0.8,-1,-1,-1\n"


def make_timeline(frame_count, fps=25):
    return Clip(
        lambda: wrap_rgb_frames(np.zeros((frame_count, 100, 200, 3), np.uint8), fps)
    ).timeline


@pytest.fixture
def parse_mot(tmp_path):
    def write_and_read(text, encoding="utf-8"):
        (tmp_path / "a.txt").write_text(text, encoding)
        return read_mot(tmp_path / "a.txt")

    return write_and_read


@pytest.mark.parametrize("fps", [10, 25, 60])
def test_written_tracks_are_read_back_at_25_fps(tmp_path, fps):
    rows = np.array([(n, 4, (n / 100, 0.1, 0.5, 0.9), 0.5, False) for n in range(12)], ROW_DTYPE)
    Tracks(rows, 200, 100).write_mot(tmp_path / "a.txt")
    timeline = make_timeline(12, fps)
    loaded = read_mot(tmp_path / "a.txt").to_tracks(timeline).rows
    assert loaded["frame"].tolist() == list(range(len(timeline)))
    assert loaded["box"] == pytest.approx(rows["box"][timeline.source_indices], abs=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        VALID_TEXT.replace(",", " "),
        VALID_TEXT.replace(",", ", ").replace("\n", "\r\n\r\n"),
        VALID_TEXT.replace(",", ";").replace(".", ","),
        VALID_TEXT.replace(",", "\t").replace("1\t1\t", "1.0\t1.000e+00\t", 1),
        "Tracks of 3 May\nframe,id,left,top,width,height,conf\n" + VALID_TEXT + ",,,,\n",
        "".join(VALID_TEXT.splitlines(True)[::-1]),
    ],
)
def test_hash_is_independent_of_delimiter_encoding_and_row_order(parse_mot, text):
    assert parse_mot(text, "utf-16").sha256 == parse_mot(VALID_TEXT).sha256 != parse_mot("").sha256


def test_ignored_ground_truth_is_dropped_and_missing_ids_are_assigned(parse_mot):
    table = parse_mot("1,-1,5,5,9,9,1\n1,-1,6,6,9,9,0\n1,-1,7,7,9,9,1\n").table
    assert table[:, 2].tolist() == [5, 7] and len(set(table[:, 1])) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VALID_TEXT + "3,1,12\n", "line 3: expected"),
        (VALID_TEXT + "3,1,nan,1,5,5\n", "line 3: expected"),
        ("1,1,5,5,about 9,9\n" + VALID_TEXT, "line 1: expected"),
        ("0,1,5,5,9,9\n", "counts frames from 1"),
        ("1,1,0.1,0.1,0.5,0.5\n", "not fractions"),
        ("0.5,1,5,5,9,9\n", "must be integers"),
        ("id,frame,x,y,w,h\n1,1,5,5,9,9\n", "column 1 is 'id'"),
        ("frame,id,cx,cy,w,h\n1,1,5,5,9,9\n", "column 3 is 'cx'"),
        ("1,1,5\n", "no line of the form"),
        ('{"boxes": []}', "no line of the form"),
    ],
)
def test_malformed_file_raises_with_cause(parse_mot, text, cause):
    with pytest.raises(DatasetError, match=cause):
        parse_mot(text)


@pytest.mark.parametrize("text", ["40,1,5,5,9,9\n", "1,1,900,500,90,90\n"])
def test_tracks_of_another_video_are_rejected(parse_mot, text):
    with pytest.raises(VideoError, match="another video"):
        parse_mot(text).to_tracks(make_timeline(3))


@pytest.mark.parametrize(
    ("header", "row_endings", "expected_ids"),
    [
        ("", ["1,1,0.8", "1,3,1", "1,7,0.5", "0,1,1", "1,12,1"], [0, 2]),  # MOT17's ground truth
        ("", ["0,3,1", "0,4,1"], []),
        ("", ["0.9,0,5", "0.8,1,6", "0.7,2,7"], [0]),  # COCO's classes
        ("", ["0.9,1,-1,-1", "0.8,2.0,-1,-1"], [0]),
        ("", ["0.9,Person", "0.8,car"], [0]),
        ("", ["1,4,7,0", "1,12,5,0"], [0, 1]),  # MOT15's world coordinates
        ("", ["0.9,-1,-1,-1", "0.8,-1,-1,-1"], [0, 1]),
        ("frame,id,left,top,width,height,Class ID", ["0", "1", ""], [0, 2]),
        ("frame,id,left,top,width,height,conf,age", ["0.9,0", "0.9,5"], [0, 1]),
    ],
)
def test_only_person_classes_are_kept(parse_mot, header, row_endings, expected_ids):
    rows = [f"1,{track_id},50,50,9,9,{ending}" for track_id, ending in enumerate(row_endings)]
    assert parse_mot("\n".join([header, *rows])).table[:, 1].tolist() == expected_ids


def test_corner_columns_are_rejected_without_header(parse_mot):
    rows = "1,1,90,20,120,90\n1,2,140,20,170,90\n"
    with pytest.raises(VideoError, match="right and bottom"):
        parse_mot(rows).to_tracks(make_timeline(1))
    expected_hash = parse_mot("1,1,90,20,30,70\n1,2,140,20,30,70\n").sha256
    assert parse_mot(f"frame, id, x1, y1, x2, y2\n{rows}").sha256 == expected_hash
    assert (
        len(
            parse_mot(f"frame,id,bb_left,bb_top,bb_width,bb_height\n{rows}")
            .to_tracks(make_timeline(1))
            .rows
        )
        == 2
    )


@pytest.mark.parametrize("box", ["5,5,40,90", "20,10,185,95", "20,30,60,150"])
def test_large_and_truncated_boxes_are_not_detected_as_corners(parse_mot, box):
    assert len(parse_mot(f"1,1,{box}\n").to_tracks(make_timeline(1)).rows) == 1


def test_corners_in_one_clip_fail_the_dataset_before_any_work(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "tracks").mkdir()
    for name, box in (("fi1", "5,5,20,40"), ("no1", "90,20,120,90")):
        write_recording(tmp_path / f"data/{name}.mp4", ("calm", 1))
        (tmp_path / f"tracks/{name}.txt").write_text(f"1,1,{box}\n")
    with pytest.raises(DatasetError, match=r"no1\.txt seems to have right and bottom"):
        TrackDirectory(tmp_path / "tracks", load_datasets(tmp_path / "data"))
