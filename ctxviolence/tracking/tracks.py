"""A clip's tracks: one box per person and frame."""

from dataclasses import dataclass

import numpy as np

from ctxviolence.support.arrays import Array, FloatArray, IntArray
from ctxviolence.support.files import PathLike, atomic_write
from ctxviolence.tracking.boxes import box_area, compute_containment, to_ltwh

ROW_DTYPE = np.dtype(
    [("frame", "<i4"), ("id", "<i4"), ("box", "<f4", 4), ("score", "<f4"), ("backup", "?")]
)
DUPLICATE_CONTAINMENT = 0.9


@dataclass(frozen=True)
class Tracks:
    """The people in a video, as `track` returns them.

    Attributes
    ----------
    rows : structured array
        One row per person and frame, in frame order. Its fields are `frame` (from 0), `id` (from
        1), `box` (left, top, right and bottom, as fractions of the frame), `score` (the detector's
        confidence) and `backup` (true where the detector missed the person, so that the box came
        from the backup tracker or was interpolated across the gap).
    width, height : int
        The size of the video's frames, in pixels.
    backup_steps : int
        How often the backup tracker's network was run.
    """

    rows: Array
    width: int
    height: int
    backup_steps: int = 0

    def by_frame(self, frames: int) -> list[Array]:
        """Split the rows by frame.

        Parameters
        ----------
        frames : int
            How many frames the video has.

        Returns
        -------
        list of structured arrays
            One per frame, empty if it has no people.
        """
        return np.split(self.rows, np.searchsorted(self.rows["frame"], np.arange(1, frames)))

    @property
    def pixel_boxes(self) -> FloatArray:
        """The box of each row, in pixels of the source video."""
        boxes: FloatArray = self.rows["box"] * np.tile([self.width, self.height], 2)
        return boxes

    def select_frames(self, frame_indices: IntArray) -> Tracks:
        """Return the tracks of the video that consists of `frame_indices`, in that order."""
        # The extra part takes the rows of any later frames.
        parts = self.by_frame(int(frame_indices.max()) + 2)
        rows = np.concatenate([parts[frame] for frame in frame_indices])
        rows["frame"] = np.repeat(
            np.arange(len(frame_indices)), [len(parts[frame]) for frame in frame_indices]
        )
        return Tracks(rows, self.width, self.height, self.backup_steps)

    def write_mot(self, path: PathLike) -> None:
        """Write MOTChallenge's text format, in which frames and pixels count from 1.

        Parameters
        ----------
        path : str or Path
            The file to write. One that exists is replaced.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        boxes = to_ltwh(self.pixel_boxes) + np.array([1, 1, 0, 0])
        table = np.column_stack(
            [self.rows["frame"] + 1, self.rows["id"], boxes, self.rows["score"]]
        )
        with atomic_write(path) as temporary_path:
            np.savetxt(temporary_path, table, fmt="%d,%d,%.2f,%.2f,%.2f,%.2f,%.3f,-1,-1,-1")


def resample_to_source(
    tracks: Tracks, source_indices: IntArray, decoded_indices: IntArray
) -> Tracks:
    """Convert tracks at 25 fps to the file's frames, counted from 0.

    `source_indices` has the file's frame that each resampled frame shows. The boxes of the other
    `decoded_indices` are interpolated. A frame that could not be decoded gets none.
    """
    earlier = np.searchsorted(source_indices, decoded_indices, side="right") - 1
    result = tracks.select_frames(earlier)
    rows = result.rows
    row_earlier = earlier[rows["frame"]]
    row_decoded = decoded_indices[rows["frame"]]
    # Rows are sorted by frame and id, so this key finds the same person in the next frame.
    stride = int(tracks.rows["id"].max(initial=0)) + 1
    keys = tracks.rows["frame"].astype(np.int64) * stride + tracks.rows["id"]
    next_keys = (row_earlier + 1) * stride + rows["id"]
    continues = np.isin(next_keys, keys)
    start, stop = (source_indices[row_earlier[continues] + offset] for offset in (0, 1))
    weights = (row_decoded[continues] - start) / (stop - start)
    next_boxes = tracks.rows["box"][np.searchsorted(keys, next_keys[continues])]
    rows["box"][continues] += weights[:, None] * (next_boxes - rows["box"][continues])
    rows["frame"] = row_decoded - decoded_indices[0]
    return result


def count_duplicate_boxes(tracks: Tracks) -> int:
    """Count the boxes that lie in a larger box of their frame by `DUPLICATE_CONTAINMENT` or more.

    With no ground truth, this cannot tell a second box on a person from someone hidden behind them.
    """
    rows = tracks.rows[np.lexsort((box_area(tracks.rows["box"]), tracks.rows["frame"]))]
    frames = rows["frame"]
    boxes = rows["box"]
    is_duplicate = np.zeros(len(rows), bool)
    for offset in range(1, np.bincount(frames).max(initial=0)):
        containment = compute_containment(boxes[:-offset], boxes[offset:])
        is_same_frame = frames[:-offset] == frames[offset:]
        is_duplicate[:-offset] |= is_same_frame & (containment >= DUPLICATE_CONTAINMENT)
    return int(is_duplicate.sum())
