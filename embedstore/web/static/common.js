// Names and paths are users' text. They reach a page only through textContent and properties.
export const NONE = "(none)", $ = selector => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function say(text, failed = false) {
  Object.assign($("#message"), {textContent: text, className: failed ? "failed" : ""});
}

// A form is posted as it is, and anything else as JSON.
export async function send(route, body) {
  const json = {headers: {"Content-Type": "application/json"}, body: JSON.stringify(body), keepalive: true};
  const response = await fetch(route, body && {method: "POST", ...body instanceof FormData ? {body} : json}).catch(() => {
    throw new Error("The server does not answer. Check that it is still running, and try again.");
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({}));
  throw Object.assign(new Error(refusal.error ?? `${response.statusText}.`), {labels: refusal.labels});
}

export const ask = async (route, body) => (await send(route, body)).json();
export const pictureOf = (uri, side) => `pictures/${side}?${new URLSearchParams({uri})}`;

export const about = await ask("about").catch(error => { say(error.message, true); throw error; });

// Where two classes have one name, each shows its id too.
const uses = new Map();
for (const [, name] of about.classes) uses.set(name, (uses.get(name) ?? 0) + 1);
export const names = new Map(about.classes.map(([id, name]) => [id, uses.get(name) > 1 ? `${name} (${id})` : name]));
export const nameOf = label => label === NONE ? "none of these" : names.get(label) ?? label;
