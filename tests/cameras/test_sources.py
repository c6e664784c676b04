"""Parsing `[NAME=]PATH` and `[NAME=]URL` arguments."""

from hypothesis import given
from hypothesis import strategies as st

from ctxviolence.cameras.sources import make_stream_name, split_sources


@given(st.text("a=@:/?#&", max_size=8))
def test_stream_name_does_not_depend_on_password(password):
    url = f"rtsp://user:{password}@127.0.0.1/a?b=c"
    expected_urls = {make_stream_name("rtsp://127.0.0.1/a?b=c"): url, "door": url}
    assert split_sources([url, f"door={url}"]) == ([], expected_urls)
