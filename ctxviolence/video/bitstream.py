"""Parsing packet headers to detect hidden frames, damage and losses that decoders do not report."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

_ZERO_RUN = bytes(256)
_VP8_SHOW_FRAME = 0x10
_VP9_SUPERFRAME_MARKER = 0b110  # the top bits of the last byte of a packet with several frames

_START_CODE = b"\0\0\1"
_NAL_SLICE = 1
_NAL_IDR_SLICE = 5
_NAL_SEQUENCE_PARAMETERS = 7
_INTRA_SLICE_TYPE = 2
_PROFILES_WITH_CHROMA_FORMAT = {44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244}


class PacketInfo(NamedTuple):
    has_frame: bool = True  # False for a frame's second field, a hidden frame or headers alone
    follows_loss: bool = False
    is_damaged: bool = False


def create_packet_parser(codec: str, extradata: bytes) -> Callable[[bytes], PacketInfo] | None:
    """Return a function to call on each packet in order, or None if `codec` has no parser."""
    if codec == "h264":
        return H264Parser(extradata).parse_packet
    parsers = {"hevc": _parse_hevc_packet, "vp8": _parse_vp8_packet, "vp9": _parse_vp9_packet}
    return parsers.get(codec)


def _parse_hevc_packet(packet: bytes) -> PacketInfo:
    """Detect the run of zeros left by a failed write, which the decoder accepts as valid data."""
    start = packet.find(_ZERO_RUN)
    # Zeros are valid as trailing padding, or before a start code.
    is_damaged = start >= 0 and packet[start:].lstrip(b"\0")[:1] not in (b"", b"\1")
    return PacketInfo(is_damaged=is_damaged)


def _parse_vp8_packet(packet: bytes) -> PacketInfo:
    return PacketInfo(has_frame=bool(packet[0] & _VP8_SHOW_FRAME))


def _parse_vp9_packet(packet: bytes) -> PacketInfo:
    """Read the flags after the profile: show_existing_frame, frame_type and show_frame."""
    is_profile_3 = packet[0] >> 4 & 3 == 3  # which takes one more bit
    is_displayed = packet[0] << is_profile_3 & 0b1010
    return PacketInfo(has_frame=bool(is_displayed) or packet[-1] >> 5 == _VP9_SUPERFRAME_MARKER)


class _SequenceParameters(NamedTuple):
    has_separate_planes: bool
    frame_number_bits: int
    allows_frame_number_gaps: bool
    allows_fields: bool


class _BitReader:
    def __init__(self, data: bytes) -> None:
        data = data.replace(b"\0\0\3", b"\0\0")  # remove the emulation prevention bytes
        self._value = int.from_bytes(data)
        self._remaining_bits = 8 * len(data)

    def read_bits(self, count: int) -> int:
        """Raises `ValueError` past the end of the data."""
        self._remaining_bits -= count
        bits = self._value >> self._remaining_bits
        self._value -= bits << self._remaining_bits
        return bits

    def read_golomb(self) -> int:
        """Read an Exp-Golomb code: n zeros, then n + 1 bits."""
        return self.read_bits(2 * (self._remaining_bits - self._value.bit_length()) + 1) - 1


class H264Parser:
    """Tracks the frame numbers in slice headers (ITU-T H.264, section 7.3).

    FFmpeg's decoder silently conceals a lost frame, which corrupts those that follow. The numbers
    reveal the loss, and distinguish it from a pause. `extradata` is the container's codec header.
    """

    def __init__(self, extradata: bytes) -> None:
        self._sequence: _SequenceParameters | None = None
        self._frame_number: int | None = None
        self._expected_numbers: tuple[int, ...] = ()
        self._first_field: tuple[int, int] | None = None
        # In MP4's format each NAL unit follows its length. Otherwise it follows a start code.
        has_lengths = len(extradata) > 8 and extradata[0] == 1
        self._length_bytes = (extradata[4] & 3) + 1 if has_lengths else 0
        with suppress(ValueError):
            if has_lengths:
                self._sequence = _parse_sequence_parameters(_BitReader(extradata[9:]))
            else:
                self._parse_units(extradata)

    def parse_packet(self, packet: bytes) -> PacketInfo:
        try:
            return self._parse_units(packet)
        except ValueError:  # malformed headers are left to the decoder
            self._expected_numbers = ()
            return PacketInfo()

    def _parse_units(self, packet: bytes) -> PacketInfo:
        has_headers = False
        for start in self._iter_unit_offsets(packet):
            unit_type = packet[start] & 31
            if unit_type == _NAL_SEQUENCE_PARAMETERS:
                reader = _BitReader(packet[start + 1 : start + 512])
                self._sequence = _parse_sequence_parameters(reader)
            elif _NAL_SLICE <= unit_type <= _NAL_IDR_SLICE:
                return self._parse_slice(packet[start], _BitReader(packet[start + 1 : start + 17]))
            has_headers = unit_type > _NAL_IDR_SLICE
        return PacketInfo(has_frame=not has_headers)

    def _iter_unit_offsets(self, packet: bytes) -> Iterator[int]:
        start = 0
        while self._length_bytes and start + self._length_bytes < len(packet):
            length = int.from_bytes(packet[start : start + self._length_bytes])
            start += self._length_bytes
            if start + length > len(packet):
                raise ValueError(f"a NAL unit of {length} bytes exceeds its packet")
            yield start
            start += length
        while not self._length_bytes and (start := packet.find(_START_CODE, start, -1) + 3) > 2:
            yield start

    def _parse_slice(self, unit_header: int, reader: _BitReader) -> PacketInfo:
        if not (sequence := self._sequence):
            return PacketInfo()
        first_macroblock = reader.read_golomb()
        slice_type = reader.read_golomb()
        reader.read_golomb()  # pic_parameter_set_id
        reader.read_bits(2 if sequence.has_separate_planes else 0)  # colour_plane_id
        frame_number = reader.read_bits(sequence.frame_number_bits)
        if first_macroblock and frame_number == self._frame_number:
            return PacketInfo(has_frame=False)  # the frame started in an earlier packet
        self._frame_number = frame_number
        is_field = sequence.allows_fields and reader.read_bits(1)
        field = (frame_number, reader.read_bits(1)) if is_field else None
        if field and self._first_field == (frame_number, 1 - field[1]):
            self._first_field = None
            return PacketInfo(has_frame=False)
        self._first_field = field
        is_idr = unit_header & 31 == _NAL_IDR_SLICE
        is_reference = unit_header >> 5 != 0
        can_check = bool(self._expected_numbers) and not sequence.allows_frame_number_gaps
        follows_loss = can_check and not is_idr and frame_number not in self._expected_numbers
        self._expected_numbers = ((frame_number + is_reference) % 2**sequence.frame_number_bits,)
        if slice_type % 5 == _INTRA_SLICE_TYPE:  # it may restart the numbering
            self._expected_numbers += (1,)
        return PacketInfo(follows_loss=follows_loss)


def _parse_sequence_parameters(reader: _BitReader) -> _SequenceParameters:
    profile = reader.read_bits(8)
    reader.read_bits(16)  # constraint flags and level
    reader.read_golomb()  # seq_parameter_set_id
    has_separate_planes = profile in _PROFILES_WITH_CHROMA_FORMAT and _parse_chroma_format(reader)
    frame_number_bits = reader.read_golomb() + 4
    if frame_number_bits > 16:
        raise ValueError(f"frame_number_bits must be at most 16, not {frame_number_bits}")
    _skip_order_count_fields(reader)
    reader.read_golomb()  # max_num_ref_frames
    allows_gaps = bool(reader.read_bits(1))
    reader.read_golomb()  # width
    reader.read_golomb()  # height
    allows_fields = not reader.read_bits(1)
    return _SequenceParameters(has_separate_planes, frame_number_bits, allows_gaps, allows_fields)


def _parse_chroma_format(reader: _BitReader) -> bool:
    """Return True if the color planes are coded separately."""
    is_full_chroma = reader.read_golomb() == 3
    has_separate_planes = is_full_chroma and bool(reader.read_bits(1))
    reader.read_golomb()  # luma bit depth
    reader.read_golomb()  # chroma bit depth
    reader.read_bits(1)  # transform bypass
    if reader.read_bits(1):
        for list_index in range(12 if is_full_chroma else 8):
            if reader.read_bits(1):
                _skip_scaling_list(reader, 16 if list_index < 6 else 64)
    return has_separate_planes


def _skip_scaling_list(reader: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = reader.read_golomb()
        scale += (code + 1) // 2 if code % 2 else -code // 2
        if scale % 256 == 0:
            return


def _skip_order_count_fields(reader: _BitReader) -> None:
    order_count_type = reader.read_golomb()
    if order_count_type == 0:
        reader.read_golomb()
    elif order_count_type == 1:
        reader.read_bits(1)
        reader.read_golomb()
        reader.read_golomb()
        for _ in range(reader.read_golomb()):
            reader.read_golomb()
