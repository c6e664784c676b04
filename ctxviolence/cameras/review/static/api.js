// HTTP requests to the server.
import { saveBlob } from "./dom.js";

// An error whose message is displayed to the user.
export class UserError extends Error {}

function formatQuery(parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => [name, value]),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

const TIMEOUT_MILLISECONDS = 60_000;
const RETRYABLE_STATUSES = [502, 503, 504];

// A connection can fail before the response, or in the middle of its body.
function throwNetworkError(error) {
  if (error.name === "AbortError") throw error;
  throw Object.assign(new UserError("The server cannot be reached"), { isRetryable: true });
}

export async function sendRequest(path, parameters = {}, options = {}) {
  const response = await fetch(path + formatQuery(parameters), options).catch(throwNetworkError);
  if (response.ok) return response;
  const { status } = response;
  const { detail } = await response.json().catch(() => ({}));
  const error = new UserError(detail ?? `The server answered with error ${status}`);
  throw Object.assign(error, { status, isRetryable: RETRYABLE_STATUSES.includes(status) });
}

// A network that drops packets gives no error, so a request needs a timeout.
const addTimeout = (signal) =>
  AbortSignal.any([AbortSignal.timeout(TIMEOUT_MILLISECONDS), ...(signal ? [signal] : [])]);

async function getBody(format, path, parameters, signal) {
  const response = await sendRequest(path, parameters, { signal: addTimeout(signal) });
  const body = await response[format]().catch(throwNetworkError);
  signal?.throwIfAborted();
  return body;
}

export const getJson = (path, parameters, signal) =>
  getBody("json", `api/${path}`, parameters, signal);

export const getBlob = (path, signal) => getBody("blob", path, {}, signal);

export async function postJson(path, value, signal) {
  const headers = { "Content-Type": "application/json" };
  const options = { method: "POST", headers, body: JSON.stringify(value), signal };
  return (await sendRequest(`api/${path}`, {}, options)).json();
}

export async function downloadFile(path, parameters, signal) {
  const response = await sendRequest(path, parameters, { signal });
  const [, name] = /filename\*?=(?:utf-8''|")([^"]*)/.exec(
    response.headers.get("Content-Disposition"),
  );
  const blob = await response.blob().catch(throwNetworkError);
  signal?.throwIfAborted();
  saveBlob(blob, decodeURIComponent(name));
}
