// The view's state, stored in the URL's fragment so that the URL can be shared.

export function readUrlState() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

let isNavigating = false;

// Makes the next change of the URL a new history entry, so that Back returns to the current view.
export function beginNavigation() {
  isNavigating = true;
}

addEventListener("popstate", () => (isNavigating = false));

// An empty value is removed from the URL.
export function writeUrlState(changes) {
  const pairs = Object.entries({ ...readUrlState(), ...changes }).filter(([, value]) => value);
  const query = String(new URLSearchParams(pairs));
  if (query === location.hash.slice(1)) return;
  try {
    if (isNavigating) history.pushState(null, "", `#${query}`);
    else history.replaceState(null, "", `#${query}`);
    isNavigating = false;
  } catch {
    // Safari limits how often the URL may change. The next change will bring it up to date.
  }
}

// Returns the two numbers of a value such as "12,3.5", or null.
export function parsePair(text = "") {
  const numbers = text.split(",").map(parseFloat);
  return numbers.length === 2 && numbers.every(Number.isFinite) ? numbers : null;
}
