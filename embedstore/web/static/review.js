// The rule of this page: it saves no label that the user has not seen and meant.
import {$, NONE, ask, element, nameOf, names, pictureOf, say} from "./common.js";

const SKIP = "", GLANCE = 600;  // ms before Enter can confirm a screen that another Enter brought
// A card has its stored `label`, what this tab has saved (`given`), and what it failed to save (`unsaved`).
let screen = {view: "suggested", cards: [], at: 0}, queue = Promise.resolve(), busy = 0;
let armedFrom = 0;  // when a bare Enter may confirm. After an Enter that meant something else, not until another key.
const earlier = [], seen = new WeakSet();  // for undo: the screen before each change, and the changes that take it back
const watcher = new IntersectionObserver(all => all.forEach(each => each.intersectionRatio > 0.7 && seen.add(each.target)), {threshold: 0.75});

const current = () => screen.cards[screen.at];
const startsAName = key => [...names.values()].some(name => name.startsWith(key));  // so that digit is typed, and labels nothing
const arm = () => { if (armedFrom === Infinity) armedFrom = 0; };

// Steps run in the order of their keys. The page shows a label as saved only once the server has said so.
function inTurn(step) {
  queue = queue.then(() => { say(""); return step(); }).catch(error => say(error.message, true)).then(draw);
}

// Until these are over, no key labels anything, since it would be on a screen that has not been seen.
function changing(step) {
  document.body.classList.toggle("busy", ++busy);
  inTurn(() => step().finally(() => document.body.classList.toggle("busy", --busy)));
}

async function load(view) {
  say("Choosing the images…");
  const {cards, status} = await ask(view, {skipped: screen.cards.filter(card => card.given === SKIP).map(card => card.uri)});
  screen = {view, at: 0, cards};
  $("#status").textContent = status;
  $("#large").hidden = true;
  $("#grid").scrollTo(0, 0);
  say(cards.length ? "" : view === "suspects" ? "No label looks wrong." : "Nothing is left to label, apart from any skipped images and near copies of labelled ones.");
}

async function write(changes) {
  try {
    return changes.length ? await ask("labels", changes) : {};
  } catch (error) {
    for (const card of screen.cards.filter(each => each.uri in (error.labels ?? {})))
      Object.assign(card, {label: error.labels[card.uri], given: error.labels[card.uri] ?? undefined, unsaved: undefined, theirs: !!error.labels[card.uri]});
    if (error.labels) error.message += " Their labels are shown now.";
    throw error;
  }
}

// Each pair is a card and its label. Skipping a card takes back what was given, unless a colleague gave it.
async function save(pairs) {
  const before = structuredClone(screen), sent = pairs.filter(([card, label]) => label !== SKIP || card.given);
  const now = await write(sent.map(([card, label]) => ({uri: card.uri, label: label || null, replaces: card.label})));
  earlier.push({screen: before, changes: sent.map(([card]) => ({uri: card.uri, label: card.given || null, replaces: now[card.uri]}))});
  for (const [card, given] of pairs) Object.assign(card, {given, unsaved: undefined}, card.uri in now && {label: now[card.uri]});
}

function give(labelOf) {
  const query = $("#find").value;
  if (busy) return;
  if (query && !choices(query).length && labelOf([]) === undefined) return say(`No class matches "${query}".`, true);
  $("#find").value = "";
  inTurn(async () => {
    const card = current(), label = card && labelOf(choices(query), card);
    if (label === undefined || label === null) return;
    if (label === SKIP && card.theirs) return move(1);
    card.unsaved = label;
    await save([[card, label]]);
    move(1);
  });
}

function confirmScreen() {
  if (busy) return;
  if (!$("#large").hidden) return enlarge();
  changing(async () => {
    const open = screen.cards.map((card, n) => [card, $("#grid").children[n]]).filter(([card]) => card.given === undefined || card.unsaved !== undefined);
    const hidden = open.find(([card, figure]) => card.unsaved === undefined && !(seen.has(figure) && figure.firstChild.complete));
    if (hidden) {
      hidden[1].scrollIntoView();
      return say("Nothing was saved yet, because some of these pictures have not been shown. Look at them, and confirm again.");
    }
    const shown = card => screen.view === "suspects" ? card.label : card.choices[0];
    if (open.length) await save(open.map(([card, figure]) => [card, card.unsaved ?? (figure.firstChild.naturalWidth ? shown(card) : SKIP)]));
    await load(screen.view);
    armedFrom = performance.now() + GLANCE;
  });
}

async function undo() {
  if (!earlier.length) return;
  const last = earlier.at(-1);
  await write(last.changes).catch(error => { if (error.labels) earlier.pop(); throw error; });
  screen = earlier.pop().screen;
  for (const card of screen.cards) card.unsaved = undefined;
  $("#status").textContent = (await ask("status", {})).status;
}

function move(by) {
  if (screen.cards[screen.at + by]) screen.at += by;
  $("#grid").children[screen.at]?.scrollIntoView({block: "nearest"});
}

// What the number keys stand for. With nine classes or fewer, each class keeps its number.
function choices(query = $("#find").value) {
  const likeliest = current()?.choices ?? [], part = query.normalize().trim().toLowerCase();
  if (!part) return names.size <= 9 ? [...names.keys()] : likeliest.slice(0, 9);
  const rank = id => names.get(id).toLowerCase() === part ? 0 : names.get(id).toLowerCase().startsWith(part) ? 1 : 2;
  return [...new Set([...likeliest, ...names.keys()])]
    .filter(id => `${names.get(id)} ${id}`.normalize().toLowerCase().includes(part)).sort((a, b) => rank(a) - rank(b)).slice(0, 9);
}

function caption(card) {
  if (card.unsaved !== undefined) return `${nameOf(card.unsaved)} (not saved)`;
  if (card.given !== undefined) return card.given === SKIP ? "skipped" : nameOf(card.given);
  return screen.view === "suspects" ? `${nameOf(card.label)}\nor ${nameOf(card.choices[0])}?` : nameOf(card.choices[0]);
}

function figureFor(card, n) {
  let figure = $("#grid").children[n];
  if (figure?.uri !== card.uri) {
    const picture = element("img", {src: pictureOf(card.uri, 240), alt: `Cannot show ${card.path}`});
    watcher.observe(figure = element("figure", {uri: card.uri, title: card.path}, picture, element("figcaption")));
  }
  const state = card.unsaved !== undefined ? "unsaved" : card.given === SKIP ? "skipped" : card.given ? "saved" : "";
  figure.className = `card ${n === screen.at ? "current" : ""} ${state}`;
  figure.lastChild.textContent = caption(card);
  figure.onclick = () => { arm(); inTurn(() => { screen.at = n; }); };
  figure.ondblclick = enlarge;
  return figure;
}

function buttonFor(id, n) {
  const key = element("kbd", {textContent: $("#find").value ? (n ? "" : "Enter") : startsAName(`${n + 1}`) ? "" : n + 1});
  return element("button", {onclick: () => { armedFrom = Infinity; give(() => id); }}, key, nameOf(id));
}

function draw() {
  const card = current(), figures = screen.cards.map(figureFor), grid = $("#grid"), doubts = screen.view === "suspects";
  if (figures.length !== grid.children.length || figures.some((each, n) => each !== grid.children[n])) grid.replaceChildren(...figures);
  const buttons = card ? choices().map(buttonFor) : [], focused = [...$("#choices").children].indexOf(document.activeElement);
  $("#choices").replaceChildren(...buttons, ...card && !buttons.length ? [element("p", {textContent: "No class matches."})] : []);
  buttons[focused]?.focus();
  $("#path").textContent = card?.path ?? "";
  $("#keep").hidden = !doubts;
  $("#confirm span").textContent = doubts ? "Keep the other labels" : "Confirm this screen";
  if (card && !$("#large").hidden) $("#large").src = pictureOf(card.uri, 900);
  for (const tab of document.querySelectorAll("[data-view]")) tab.classList.toggle("current", tab.dataset.view === screen.view);
}

function enlarge() {
  $("#large").hidden = !$("#large").hidden;
  draw();
}

function enter({repeat, ctrlKey, metaKey}) {
  const meansOther = $("#find").value || !$("#large").hidden;
  if ($("#find").value) give(found => found[0]);
  else if (meansOther) enlarge();
  else if (!repeat && (ctrlKey || metaKey || performance.now() >= armedFrom)) confirmScreen();
  else if (armedFrom === Infinity) inTurn(() => say("To confirm the whole screen, press Ctrl+Enter."));
  if (meansOther) armedFrom = Infinity;
  if (!$("#find").value) $("#grid").focus();
}

const BUTTONS = {
  confirm: confirmScreen, enlarge, undo: () => changing(undo),
  keep: () => give((_, card) => card?.label), none: () => give(() => NONE), skip: () => give(() => SKIP),
};

function actionFor(event) {
  const {key, target} = event, across = getComputedStyle($("#grid")).gridTemplateColumns.split(" ").length;
  if (event.isComposing || event.keyCode === 229) return;
  if (target.matches("button, a") && [" ", "Enter"].includes(key) && !event.ctrlKey && !event.metaKey) return;
  if (key === "Enter") return () => enter(event);
  if (event.ctrlKey || event.metaKey || event.altKey) return key === "z" && !$("#find").value && BUTTONS.undo;
  if (key === "Escape") return () => { $("#find").value = ""; $("#grid").focus(); $("#large").hidden = true; draw(); };
  if (target === $("#find")) return;
  const step = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -across, ArrowDown: across}[key];
  if (step) return () => { arm(); $("#grid").focus({preventScroll: true}); inTurn(() => move(step)); };
  if (event.repeat && /^(\d|=|Delete)$/.test(key)) return () => {};
  if (/^\d$/.test(key) && startsAName(key)) return;
  if (/^[1-9]$/.test(key)) return () => { arm(); give(found => found[key - 1]); };
  return {0: BUTTONS.none, "=": BUTTONS.keep, Delete: BUTTONS.skip, " ": enlarge, "/": () => $("#find").focus()}[key];
}

addEventListener("keydown", event => {
  const action = actionFor(event), isText = event.key.length === 1 ? event.key !== " " : ["Dead", "Process"].includes(event.key);
  if (action) {
    event.preventDefault();
    action();
  } else if (event.key === "Enter" && event.repeat) event.preventDefault();
  else if (isText && !event.ctrlKey && !event.metaKey) $("#find").focus();
});
// After a click, Space and Enter must not press that button again.
addEventListener("click", event => event.detail && event.target.closest("button") && $("#grid").focus({preventScroll: true}));
for (const [id, action] of Object.entries(BUTTONS)) $(`#${id}`).onclick = action;
// A second click or Enter on the button, straight after the first, is not about the new screen.
$("#confirm").onclick = () => (armedFrom === Infinity || performance.now() >= armedFrom) && confirmScreen();
for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => changing(() => load(tab.dataset.view));
$("#find").oninput = () => { armedFrom = Infinity; draw(); };
$("#large").onclick = enlarge;
changing(() => load("suggested"));
