// What both pages share: building elements, calling the server, and the names of the classes.
// Names and paths are users' text. They reach a page only through textContent and properties.

export const NONE = "(none)";  // the label that means "none of these"
export const THUMBNAIL_SIDE = 240;
export const LARGE_SIDE = 900;
const MAX_KEEPALIVE_LENGTH = 16000;  // A browser refuses to send a larger body on behalf of a page that may close.

export const $ = selector => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function showMessage(text) {
  Object.assign($("#message"), {textContent: text, className: ""});
}

export function showError(text) {
  Object.assign($("#message"), {textContent: text, className: "failed"});
}

// Returns the options of fetch: a GET without a body, a form posted as it is, and anything else posted as JSON.
function requestOptions(body) {
  if (!body) return undefined;
  if (body instanceof FormData) return {method: "POST", body};
  const json = JSON.stringify(body);
  const keepalive = json.length <= MAX_KEEPALIVE_LENGTH;
  return {method: "POST", headers: {"Content-Type": "application/json"}, body: json, keepalive};
}

// Returns the server's response, or throws. The error has its `status`, and after a conflict the stored `labels` by uri.
export async function request(route, body) {
  let response;
  try {
    response = await fetch(route, requestOptions(body));
  } catch {
    throw new Error("The server does not answer. Check that it is still running, and try again.");
  }
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  const error = new Error(refusal.error ?? `${response.statusText}.`);
  error.status = response.status;
  error.labels = refusal.labels;
  throw error;
}

export async function requestJson(route, body) {
  const response = await request(route, body);
  return response.json();
}

export function pictureUrl(uri, side) {
  return `pictures/${side}?${new URLSearchParams({uri})}`;
}

// Returns how many cards an arrow key moves through the grid, or undefined for any other key.
export function arrowStep(key) {
  const columns = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  return {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns}[key];
}

// Maps each class's id to the name to show. Where two classes have one name, each shows its id too.
export function displayNames(classes) {
  const counts = new Map();
  for (const [, name] of classes) counts.set(name, (counts.get(name) ?? 0) + 1);
  const names = new Map();
  for (const [id, name] of classes) names.set(id, counts.get(name) > 1 ? `${name} (${id})` : name);
  return names;
}

export const about = await requestJson("about").catch(error => {
  showError(error.message);
  throw error;
});
export const classNames = displayNames(about.questions[0].classes);

export function nameOf(label, names = classNames) {
  if (label === NONE) return "none of these";
  return names.get(label) ?? label;
}
