// The address holds the state. Only a dropped picture cannot be in it, and stays in the history's entry.
import {$, NONE, about, ask, element, nameOf, names, pictureOf, say, send} from "./common.js";

const NO_CLASS = "(no class)", HIDDEN = ["uri", "box", "name", "query"], captions = new WeakMap();
let rows = [], shown = null, loads = 0, loading = false;  // A row's `query` is the probability that it shows the text.
let isOpenedHere = false;  // the enlarged image added an entry to the history, which closing it takes back

const state = () => new URLSearchParams(location.search);
const filters = () => JSON.parse(state().get("filters") ?? "[]");
const option = (value, textContent = value) => element("option", {value, textContent});
const percent = share => `${Math.round(100 * share)}%`;

function addressWith(changes) {
  const next = state();
  for (const [key, value] of Object.entries(changes)) value ? next.set(key, value) : next.delete(key);
  return next.size ? `?${next}` : location.pathname;
}

function go(changes, picture = history.state) {
  history.pushState(picture, "", addressWith({open: "", ...changes}));
  show();
}

function form(more) {
  const body = new FormData(), chosen = state().get("class"), all = filters();
  if (chosen) all.push({column: "prediction", op: "=", value: chosen === NO_CLASS ? null : chosen});
  const fields = {q: state().get("q"), like: state().get("like"), image: history.state, filters: JSON.stringify(all), ...more};
  for (const [key, value] of Object.entries(fields)) if (value) body.set(key, value);
  return body;
}

function chip(text, remove) {
  return element("button", {textContent: `${text} ×`, ariaLabel: `Remove: ${text}`, onclick: remove});
}

function drawControls() {
  $("#q").value = state().get("q") ?? "";
  $("#class").value = state().get("class") ?? "";
  const without = n => JSON.stringify(filters().filter((_, other) => other !== n));
  $("#chips").replaceChildren(
    ...filters().map((each, n) => chip(`${each.column} ${each.op} ${each.value}`, () => go({filters: without(n)}))),
    ...state().has("like") ? [chip(`Like ${state().get("like").split("/").pop()}`, () => go({like: ""}))] : [],
    ...history.state ? [chip(`Like ${history.state.name}`, () => go({picture: ""}, null))] : [],
  );
}

function caption(row) {
  if (row.answered_by === "user") return `${nameOf(row.prediction ?? NONE)} ✓`;
  if (row.prediction) return `${nameOf(row.prediction)} ${percent(row.probability)}`;
  return names.size ? row.reason ?? "not sure" : row.label ?? row.path.split("/").pop();
}

function card(row) {
  const picture = element("img", {loading: "lazy", alt: row.path, src: pictureOf(row.uri, 240)});
  const onclick = () => { history.pushState(history.state, "", addressWith({open: row.uri})); isOpenedHere = true; enlarge(row); };
  captions.set(row, element("span", {textContent: caption(row)}));
  return element("button", {className: "card", title: row.path, onclick}, picture, captions.get(row));
}

function summary() {
  if (state().has("picture") && !history.state) return "This address was for a dropped picture, which it cannot hold. Drop the picture again.";
  if (!rows.length) return shown === "" ? "This store has no images yet." : "No image matches. Remove a filter, or choose another class.";
  const count = `${rows.length.toLocaleString()} ${rows.length === 1 ? "image" : "images"}${$("#more").hidden ? "" : " so far"}`;
  if (rows.every(row => typeof row.query === "number" && row.query < 0.5)) return `${count}. None seems to show that, so these are only the nearest.`;
  return "score" in rows[0] ? `${count}, best first.` : `${count}.`;
}

async function load() {
  const mine = ++loads;
  loading = true;
  say("Loading…");
  try {
    const page = await ask("rows", form({start: rows.length}));
    if (mine !== loads) return;
    rows.push(...page.rows);
    $("#grid").append(...page.rows.map(card));
    Object.assign($("#more"), {hidden: !page.more, textContent: "Show more"});
    say(summary());
  } catch (error) {
    if (mine !== loads) return;
    say(error.message, true);
    Object.assign($("#more"), {hidden: false, textContent: "Try again"});
  }
  loading = false;
}

async function show() {
  const view = state();
  isOpenedHere = false;
  view.delete("open");
  try { drawControls(); } catch { return go({filters: ""}); }  // an address that was cut short
  if (shown !== `${view}`) {
    [shown, rows, $("#more").hidden] = [`${view}`, [], true];
    $("#detail").close();
    $("#grid").replaceChildren();
    await load();
  }
  const uri = state().get("open");
  if (!uri) return $("#detail").close();
  const row = rows.find(each => each.uri === uri) ?? await ask("rows", {like: uri}).then(
    page => page.rows.find(each => each.uri === uri), error => say(error.message, true));
  if (row) enlarge(row);
}

function enlarge(row) {
  const [left, top, right, bottom] = row.box ?? [], box = $("#detail i");
  $("#detail img").src = pictureOf(row.uri, 900);
  box.hidden = !row.box;
  if (row.box) box.style.inset = [top, 1 - right, 1 - bottom, left].map(share => `${100 * share}%`).join(" ");
  const facts = Object.entries(row).filter(([key, value]) => value !== null && !HIDDEN.includes(key));
  $("#detail dl").replaceChildren(...facts.flatMap(([key, value]) => [
    element("dt", {textContent: key.replaceAll("_", " ")}), element("dd", {textContent: key === "prediction" ? nameOf(value) : value}),
  ]));
  const field = $(names.size ? "#label" : "#typed");
  const stored = [...field.options ?? []].find(each => [each.value, each.text].some(x => x.toLowerCase() === row.label?.toLowerCase()));
  field.value = (names.size ? stored?.value ?? row.prediction : row.label) ?? "";
  $("#saved").textContent = "";
  $("#like").onclick = () => go({like: row.uri, q: "", picture: ""}, null);
  $("#correct").onsubmit = event => { event.preventDefault(); correct(row, field.value.trim()); };
  if (!$("#detail").open) $("#detail").showModal();
}

async function correct(row, label) {
  try {
    const saved = await ask("labels", [{uri: row.uri, label, replaces: row.label}]);
    for (const each of new Set([row, ...rows.filter(other => other.uri in saved)])) {
      Object.assign(each, {label}, names.size ? {prediction: label, probability: null, answered_by: "user"} : {});
      captions.get(each)?.replaceChildren(caption(each));
    }
    enlarge(row);
    $("#saved").textContent = "Saved.";
  } catch (error) {
    if (error.labels) row.label = error.labels[row.uri];
    $("#saved").textContent = error.labels
      ? `Not saved: someone has just labelled this "${nameOf(row.label) ?? ""}". Save again to replace that.` : `Not saved. ${error.message}`;
  }
}

async function download() {
  try {
    const href = URL.createObjectURL(await (await send("selection.csv", form({count: rows.length}))).blob());
    element("a", {href, download: `${about.name}.csv`}).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  } catch (error) { say(error.message, true); }
}

function searchBy(file) {
  if (file) go({q: "", like: "", picture: `${Date.now()}`}, file);
}

const classes = () => [...names].map(([id, name]) => option(id, name));
$("#class").append(...classes(), option(NO_CLASS, "No class"));
$("#label").append(...classes(), option(NONE, nameOf(NONE)));
$("#column").append(...about.columns.map(name => option(name)));
$("#op").append(...about.operators.map(name => option(name)));
$(names.size ? "#typed" : "#label").remove();
$("#class").hidden = !names.size;
$("#review").hidden = !names.size || about.read_only;
$("#correct").hidden = about.read_only;

$("#search").onsubmit = event => { event.preventDefault(); go({q: $("#q").value.trim(), like: "", picture: ""}, null); };
$("#filter").onsubmit = event => {
  event.preventDefault();
  $("details").open = false;
  go({filters: JSON.stringify([...filters(), {column: $("#column").value, op: $("#op").value, value: $("#value").value}])});
};
$("#class").onchange = () => go({class: $("#class").value});
$("#choose").onclick = () => $("#file").click();
$("#file").onchange = ({target}) => { searchBy(target.files[0]); target.value = ""; };
$("#download").onclick = download;
$("#more").onclick = () => loading || load();
$("#detail").onclose = () => $("#detail").open || (isOpenedHere ? history.back() : history.replaceState(history.state, "", addressWith({open: ""})));
$("#grid").onkeydown = event => {
  const cards = [...$("#grid").children], across = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across}[event.key];
  if (step && !event.altKey) { event.preventDefault(); cards[cards.indexOf(event.target) + step]?.focus(); }
};
addEventListener("dragover", event => event.preventDefault());
addEventListener("drop", event => { event.preventDefault(); searchBy(event.dataTransfer.files[0]); });
addEventListener("popstate", show);
new IntersectionObserver(([end]) => end.isIntersecting && $("#more").textContent === "Show more" && $("#more").click(), {rootMargin: "300px"}).observe($("#more"));
show();
