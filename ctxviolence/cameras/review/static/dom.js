// DOM helpers. Text is only ever inserted as text, never as HTML.

const TOAST_MILLISECONDS = 4000;
let hideTimer = 0;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Hides the element if there is no text.
export function setText(id, text) {
  const node = getElement(id);
  node.hidden = !text;
  if (node.textContent !== text) node.textContent = text;
}

// Unlike `disabled`, this leaves the keyboard's focus where it is.
export function setEnabled(id, isEnabled) {
  getElement(id).ariaDisabled = String(!isEnabled);
}

// Replacing the options closes a list that is open, so they are kept unless they have changed.
export function setOptions(id, pairs, value) {
  const select = getElement(id);
  if (select.dataset.pairs !== JSON.stringify(pairs)) {
    select.dataset.pairs = JSON.stringify(pairs);
    select.replaceChildren(
      ...pairs.map(([value, text]) => createElement("option", { value }, text)),
    );
  }
  if (select.value !== value) select.value = value;
}

export function showToast(text, { isError = false } = {}) {
  setText("message", text);
  getElement("message").className = isError ? "failed" : "";
  clearTimeout(hideTimer);
  hideTimer = setTimeout(() => setText("message", ""), TOAST_MILLISECONDS * (isError ? 4 : 1));
}

export function saveBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

// Each new signal aborts the previous one, so that a stale response is dropped.
export function createSignalSource() {
  let controller = new AbortController();
  return () => {
    controller.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
