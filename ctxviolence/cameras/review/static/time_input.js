// The field in which a time is typed, on the camera's clock.
import { getJson, UserError } from "./api.js";
import { getElement, showToast } from "./dom.js";
import { formatDay, NO_DAY } from "./format.js";
import { clearMarks } from "./marks.js";
import { getUtcOffset, selectPosition, showDay, timeline } from "./timeline.js";
import { beginNavigation } from "./url_state.js";

const TIME_PATTERN =
  /^(?:(\d{4}-\d\d-\d\d)[ t]+)?(\d+?)(?:[:.h ]?([0-5]\d)(?:[:. ]?([0-5]\d))?)?? ?(?:([ap])\.?m\.?)?$/;

// Returns the day, and the seconds since its midnight or since the start of untimed footage.
function parseTime(text) {
  const normalized = text.normalize("NFKC").trim().toLowerCase();
  const [, day = timeline.day, hour, minute = 0, second = 0, meridiem] =
    TIME_PATTERN.exec(normalized) ?? [];
  const isValidDay = day === NO_DAY || new Date(day).toJSON()?.startsWith(day);
  const maxHour = meridiem ? 12 : day === NO_DAY ? Infinity : 23;
  if (!(hour <= maxHour && isValidDay))
    throw new UserError(`“${text}” is not a time like 14:05, 2:05:30 pm or 2027-01-02 14:05`);
  const hours = meridiem ? (hour % 12) + (meridiem === "p" ? 12 : 0) : Number(hour);
  return { day, seconds: 3600 * hours + 60 * minute + Number(second) };
}

// A clock change leaves a local time with two positions, or with none.
function findPositions(day, seconds) {
  if (day === NO_DAY) return [seconds];
  const localTime = Date.parse(day) / 1000 + seconds;
  return timeline.data.offsets
    .map(([, offset]) => localTime - offset)
    .filter((position) => position + getUtcOffset(position) === localTime);
}

async function goToTypedTime() {
  const text = getElement("time").value;
  const { day, seconds } = parseTime(text);
  getElement("time").blur();
  if (day !== timeline.day || !timeline.data) {
    const { camera } = timeline;
    if (!(await getJson("days", { camera })).includes(day))
      throw new UserError(`${camera} has no footage on ${day}`);
    beginNavigation();
    clearMarks();
    await showDay(camera, day);
  }
  const positions = findPositions(day, seconds);
  if (!positions.length)
    throw new UserError(`The clock change of ${formatDay(day)} skipped ${text}`);
  if (positions.length > 1) showToast(`The clock change repeated ${text}. This is the first`);
  selectPosition(positions[0]);
}

export function registerTimeInput() {
  getElement("time-form").onsubmit = (event) => {
    event.preventDefault();
    goToTypedTime();
  };
}
