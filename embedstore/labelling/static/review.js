// Names and paths are users' text. They reach the page only through textContent and properties.
const COLUMNS = 6, NONE = "(none)", SKIP = "";
const $ = selector => document.querySelector(selector);

const names = new Map(await (await fetch("classes")).json());
// A card's `given` is what the server has saved for it: a class, NONE or SKIP, or null for nothing yet.
let screen = {view: "suggested", cards: [], at: 0};
const earlier = [];  // for undo: the screen before each change, and the labels that take the change back
let queue = Promise.resolve();

async function post(route, body = {}) {
  const response = await fetch(route, {
    method: "POST", headers: {"Content-Type": "application/json"}, body: JSON.stringify(body), keepalive: true,
  });
  if (!response.ok) throw new Error((await response.json().catch(() => ({}))).error ?? response.statusText);
  return response.json();
}

// Steps run in the order of their keys. The page shows a label as saved only once the server has said so.
function inTurn(step) {
  queue = queue.then(step).then(
    () => document.body.classList.remove("failed"),
    error => {
      document.body.classList.add("failed");
      $("#status").textContent = `That did not work: ${error.message} Is embedstore review still running?`;
    },
  ).then(draw);
}

async function load(view) {
  document.body.classList.add("busy");
  const {cards, status} = await post(view).finally(() => document.body.classList.remove("busy"));
  screen = {view, at: 0, cards: cards.map(card => ({...card, given: null}))};
  $("#status").textContent = status;
}

async function save(cards, labelOf) {
  await post("labels", Object.fromEntries(cards.map(card => [card.id, labelOf(card)])));
  earlier.push({screen: structuredClone(screen), labels: Object.fromEntries(cards.map(card => [card.id, card.given]))});
  for (const card of cards) card.given = labelOf(card);
}

function give(labelOf) {
  const query = takeQuery();
  inTurn(async () => {
    const card = screen.cards[screen.at], label = card && labelOf(choices(query));
    if (label === undefined) return;
    await save([card], () => label);
    move(1);
  });
}

function confirmScreen() {
  if (document.body.classList.contains("busy")) return;  // or a second Enter would confirm images not yet seen
  document.body.classList.add("busy");
  inTurn(() => save(screen.cards.filter(card => card.given === null), card => card.choices[0])
    .then(() => load(screen.view)).finally(() => document.body.classList.remove("busy")));
}

async function undo() {
  if (!earlier.length) return;
  await post("labels", earlier.at(-1).labels);
  screen = earlier.pop().screen;
}

function move(by) {
  if (screen.cards[screen.at + by]) screen.at += by;
}

function takeQuery() {
  const query = $("#find").value;
  $("#find").value = "";
  return query;
}

// What the number keys stand for. With nine classes or fewer, each class keeps its number.
function choices(query = $("#find").value) {
  const likeliest = screen.cards[screen.at]?.choices ?? [], part = query.trim().toLowerCase();
  if (!part) return names.size <= 9 ? [...names.keys()] : likeliest.slice(0, 9);
  const rank = id => names.get(id).toLowerCase() === part ? 0 : names.get(id).toLowerCase().startsWith(part) ? 1 : 2;
  return [...new Set([...likeliest, ...names.keys()])]
    .filter(id => `${names.get(id)} ${id}`.toLowerCase().includes(part)).sort((a, b) => rank(a) - rank(b)).slice(0, 9);
}

function nameOf(label) {
  return label === NONE ? "none of these" : label === SKIP ? "skipped" : names.get(label) ?? label;
}

function figureFor(card, n) {
  const known = $("#grid").children[n];
  const figure = known?.dataset.id === card.id ? known : $("#card").content.firstChild.cloneNode(true);
  if (figure !== known) Object.assign(figure.querySelector("img"), {src: `images/${card.id}/240`, alt: card.path});
  figure.dataset.id = card.id;
  figure.title = card.path;
  figure.className = `${n === screen.at ? "current" : ""} ${card.given === SKIP ? "skipped" : card.given ? "saved" : ""}`;
  figure.querySelector("s").textContent = card.label && card.label !== card.given ? nameOf(card.label) : "";
  figure.querySelector("span").textContent = nameOf(card.given ?? card.choices[0]);
  figure.onclick = () => inTurn(() => { screen.at = n; });
  figure.ondblclick = enlarge;
  return figure;
}

function buttonFor(id, n) {
  const button = document.createElement("button"), key = document.createElement("kbd"), typing = $("#find").value;
  key.textContent = typing ? (n ? "" : "Enter") : n + 1;
  button.append(key, nameOf(id));
  button.onclick = () => give(() => id);
  return button;
}

function draw() {
  const card = screen.cards[screen.at], figures = screen.cards.map(figureFor), grid = $("#grid");
  if (figures.length !== grid.children.length || figures.some((each, n) => each !== grid.children[n]))
    grid.replaceChildren(...figures);
  $("#choices").replaceChildren(...(card ? choices().map(buttonFor) : []));
  $("#path").textContent = card?.path ?? "";
  if (card && !$("#large").hidden) $("#large").src = `images/${card.id}/900`;
  for (const tab of document.querySelectorAll("[data-view]")) tab.classList.toggle("current", tab.dataset.view === screen.view);
}

function enlarge() {
  $("#large").hidden = !$("#large").hidden;
  draw();
}

const BUTTONS = {confirm: confirmScreen, none: () => give(() => NONE), skip: () => give(() => SKIP), enlarge, undo: () => inTurn(undo)};
const STEPS = {ArrowLeft: -1, ArrowRight: 1, ArrowUp: -COLUMNS, ArrowDown: COLUMNS};

function actionFor({key, ctrlKey, metaKey, altKey, repeat}) {
  if (ctrlKey || metaKey || altKey) return key === "z" && BUTTONS.undo;
  if (key === "Escape") return () => { takeQuery(); $("#find").blur(); $("#large").hidden = true; draw(); };
  if ($("#find").value) return key === "Enter" && (() => give(found => found[0]));
  if (key in STEPS) return () => inTurn(() => move(STEPS[key]));
  if (/^[1-9]$/.test(key) && document.activeElement !== $("#find")) return () => give(found => found[key - 1]);
  if (key === "0" && document.activeElement !== $("#find")) return BUTTONS.none;
  return {Enter: repeat ? () => {} : confirmScreen, Delete: BUTTONS.skip, " ": enlarge}[key];
}

addEventListener("keydown", event => {
  const action = actionFor(event);
  if (action) {
    event.preventDefault();
    document.activeElement.blur();
    action();
  } else if (event.key.length === 1 && !event.ctrlKey && !event.metaKey) $("#find").focus();
});
for (const [id, action] of Object.entries(BUTTONS)) $(`#${id}`).onclick = action;
for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => inTurn(() => load(tab.dataset.view));
$("#find").oninput = draw;
$("#large").onclick = enlarge;
inTurn(() => load("suggested"));
