// Small pieces of the page: icons, buttons, dialogs, and the toasts that report on saves and downloads.
import {$, element} from "../common.js";

export const HAS_MOUSE = !matchMedia("(pointer: coarse)").matches;
const SVG = "http://www.w3.org/2000/svg";
const TOAST_MS = 10000;
const GONE = 410;

const toasts = $("#toasts");
const toastsById = new Map();
const openDialogs = [];

export function icon(name) {
  const use = document.createElementNS(SVG, "use");
  use.setAttribute("href", `static/icons.svg#${name}`);
  const svg = document.createElementNS(SVG, "svg");
  svg.append(use);
  return svg;
}

// Returns a click handler that ignores the second click of a double click. By then, the first may have put another
// control under the pointer.
export function singleClick(action) {
  return event => {
    if (event.detail <= 1) action(event);
  };
}

export function isTyping(event) {
  return event.target.matches("input:not([type=checkbox], [type=range])");
}

// Shows a modal dialog. The toasts go into it, since everything outside it is covered and cannot be pressed.
export function openDialog(dialog) {
  if (dialog.open) return;
  dialog.showModal();
  openDialogs.push(dialog);
  dialog.append(toasts);
  dialog.addEventListener("close", () => {
    openDialogs.splice(openDialogs.indexOf(dialog), 1);
    (openDialogs.at(-1) ?? document.body).append(toasts);
  }, {once: true});
}

// Shows a message in place of any with that id. An error stays until it is dismissed. `action` is {text, run}.
export function showToast(id, text, {action, isError = false, stays = isError} = {}) {
  hideToast(id);
  const toast = element("div", {className: isError ? "toast error" : "toast"}, element("p", {textContent: text}));
  if (isError) toast.role = "alert";
  if (action) {
    const onclick = singleClick(() => {
      hideToast(id);
      action.run();
    });
    toast.append(element("button", {className: "quiet action", textContent: action.text, onclick}));
  }
  const dismiss = singleClick(() => hideToast(id));
  toast.append(element("button", {className: "quiet", ariaLabel: "Dismiss", onclick: dismiss}, icon("close")));
  toasts.append(toast);
  toastsById.set(id, toast);
  if (!stays) setTimeout(() => toast.remove(), TOAST_MS);
}

export function hideToast(id) {
  toastsById.get(id)?.remove();
  toastsById.delete(id);
}

// Reports a request that failed, and offers to send it again. A list that the server has forgotten needs a reload.
export function showFailure(id, what, error, retry) {
  const reload = {text: "Reload", run: () => location.reload()};
  const action = error.status === GONE ? reload : {text: "Try again", run: retry};
  showToast(id, `${what} ${error.message}`, {action, isError: true});
}

for (const sheet of document.querySelectorAll("dialog.sheet")) {
  sheet.addEventListener("pointerdown", ({clientX, clientY, target}) => {
    const {left, right, top, bottom} = sheet.getBoundingClientRect();
    const isOutside = clientX < left || clientX > right || clientY < top || clientY > bottom;
    if (target === sheet && isOutside) sheet.close();
  });
}
