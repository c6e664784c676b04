"""What a person does on the review page. Every wait has a timeout."""

import re
import time
from contextlib import contextmanager

TIMEOUT_SECONDS = 60
_HAS_COLOURS = """(expected) => expected.every(([fraction, name]) => {
  const { data } = chart.getContext("2d").getImageData(fraction * chart.width, 30, 1, 1);
  const colour = `#${Uint8Array.from(data).slice(0, 3).toHex()}`;
  const isColour = (name) => getComputedStyle(chart).getPropertyValue(`--${name}`) === colour;
  return data[3] && name === (["judged", "missing"].find(isColour) ?? "other");
})"""


class Operator:
    def __init__(self, page, download_directory):
        self.page = page
        self.download_directory = download_directory
        self.press = page.keyboard.press

    def wait_for_text(self, selector, text):
        self.page.locator(selector, has_text=text).first.wait_for()

    def wait_for_incident(self, name):
        """Wait until an incident has been shown for long enough to be decided."""
        self.wait_for_text("#facts", name)
        self.page.locator("#confirm[aria-disabled=false]").wait_for()

    def decide_incident(self, name, key):
        self.wait_for_incident(name)
        self.press(key)

    def click_timeline(self, fraction, clock):
        """Click at a fraction of the timeline's width, and wait for the frame of that time."""
        self.page.locator("#chart").wait_for()
        width = self.page.locator("#chart").bounding_box()["width"]
        self.page.click("#chart", position={"x": fraction * width, "y": 50})
        self.page.locator("#incident").wait_for(state="hidden")
        self.wait_for_frame(clock)

    def wait_for_frame(self, clock):
        self.wait_for_text("#clock", re.compile(clock))
        self.page.locator("#cover").wait_for(state="hidden")

    def go_to_time(self, text):
        self.page.fill("#time", text)
        self.press("Enter")

    def wait_for_colours(self, expected):
        """`expected` maps fractions of the chart's width to "judged", "missing" or "other"."""
        self.page.wait_for_function(_HAS_COLOURS, arg=list(map(list, expected.items())))

    def wait_for_download(self, pattern):
        """Return the path of the downloaded file whose name matches the glob `pattern`."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            paths = [path for path in self.download_directory.glob(pattern) if path.stat().st_size]
            self.page.wait_for_timeout(50)  # runs the driver's events, and lets a write finish
            if paths:
                return paths[0]
            assert time.monotonic() < deadline, f"no download matches {pattern!r}"

    def pause_playback(self):
        """In one step, since a video that has just ended is paused already."""
        press = "play.dispatchEvent(new KeyboardEvent('keydown', {key: ' ', bubbles: true}))"
        self.page.evaluate(f"play.textContent === 'Pause' && {press}")

    @contextmanager
    def expect_save(self):
        with self.page.expect_response(
            lambda response: response.request.method == "POST"
        ) as response:
            yield
        assert response.value.ok, response.value.text()
