// The review page: shows a screen of images with their likeliest classes, to be confirmed or corrected.
// Its rule is that it saves no label that the user has not seen and meant.
import {
  $, LARGE_SIDE, NONE, THUMBNAIL_SIDE, arrowStep, classNames, element, nameOf, pictureUrl, requestJson, showError,
  showMessage,
} from "./common.js";

const SKIP = "";  // stands for the label of a card that was skipped
const GLANCE_MS = 600;  // before Enter can confirm a screen that another Enter brought
const MAX_CHOICES = 9;  // one for each of the keys 1 to 9
const BLOCKED = Infinity;
const IME_KEY_CODE = 229;  // a key that an input method is handling

// Besides its uri, path and choices, a card has:
//   label              the label in the store
//   saved              what this tab has saved for it, or SKIP
//   unsaved            what this tab failed to save
//   labelledElsewhere  whether a colleague's label turned up in a conflict
let screen = {view: "suggested", cards: [], position: 0};
let queue = Promise.resolve();
let pendingScreenChanges = 0;
// The time from which a bare Enter may confirm. After an Enter that meant something else, BLOCKED until another key.
let enterAllowedFrom = 0;
const undoStack = [];  // the screen before each change, and the changes that take it back

const seenFigures = new WeakSet();  // those that have been mostly inside the window
const visibility = new IntersectionObserver(entries => {
  for (const entry of entries) {
    if (entry.intersectionRatio > 0.7) seenFigures.add(entry.target);
  }
}, {threshold: 0.75});

function currentCard() {
  return screen.cards[screen.position];
}

function isEnlarged() {
  return !$("#large").hidden;
}

// A digit that starts a class's name is typed into the search field, and labels nothing.
function startsAClassName(key) {
  return [...classNames.values()].some(name => name.startsWith(key));
}

function unblockEnter() {
  if (enterAllowedFrom === BLOCKED) enterAllowedFrom = 0;
}

// ---- The order of steps

// Runs steps in the order of their keys. The page shows a label as saved only once the server has said so.
function enqueue(step) {
  queue = queue
    .then(() => {
      showMessage("");
      return step();
    })
    .catch(error => showError(error.message))
    .then(draw);
}

function countScreenChanges(difference) {
  pendingScreenChanges += difference;
  document.body.classList.toggle("busy", pendingScreenChanges > 0);
}

// Enqueues a step that replaces the screen. Until it is over no key labels anything, since that screen is unseen.
function enqueueScreenChange(step) {
  countScreenChanges(1);
  enqueue(() => step().finally(() => countScreenChanges(-1)));
}

// ---- Loading and saving

async function loadScreen(view) {
  showMessage("Choosing the images…");
  const skipped = screen.cards.filter(card => card.saved === SKIP).map(card => card.uri);
  const {cards, status} = await requestJson(view, {skipped});
  screen = {view, cards, position: 0};
  $("#status").textContent = status;
  $("#large").hidden = true;
  $("#grid").scrollTo(0, 0);
  if (cards.length) showMessage("");
  else if (view === "suspects") showMessage("No label looks wrong.");
  else showMessage("Nothing is left to label, apart from any skipped images and near copies of labelled ones.");
}

// Sends changes, and returns the new labels by uri. After a conflict, the cards take the labels that are stored.
async function postChanges(changes) {
  if (!changes.length) return {};
  try {
    return await requestJson("labels", changes);
  } catch (error) {
    if (error.labels) {
      adoptStoredLabels(error.labels);
      error.message += " Their labels are shown now.";
    }
    throw error;
  }
}

function adoptStoredLabels(labels) {
  for (const card of screen.cards) {
    if (!(card.uri in labels)) continue;
    card.label = labels[card.uri];
    card.saved = card.label ?? undefined;
    card.unsaved = undefined;
    card.labelledElsewhere = Boolean(card.label);
  }
}

// Saves a list of {card, label}. Skipping a card takes back the label that was saved for it.
async function saveLabels(decisions) {
  const screenBefore = structuredClone(screen);
  const toSend = decisions.filter(({card, label}) => label !== SKIP || card.saved);
  const changes = toSend.map(({card, label}) => ({uri: card.uri, label: label || null, replaces: card.label}));
  const stored = await postChanges(changes);

  const reverse = toSend.map(({card}) => ({uri: card.uri, label: card.saved || null, replaces: stored[card.uri]}));
  undoStack.push({screen: screenBefore, changes: reverse});
  for (const {card, label} of decisions) {
    card.saved = label;
    card.unsaved = undefined;
    if (card.uri in stored) card.label = stored[card.uri];
  }
}

// Labels the current card and moves on. `pickLabel(choices, card)` is asked once the earlier steps are over.
function labelCurrentCard(pickLabel) {
  if (pendingScreenChanges) return;
  const query = $("#find").value;
  if (query && !choices(query).length && pickLabel([]) === undefined) {
    showError(`No class matches "${query}".`);
    return;
  }
  $("#find").value = "";
  enqueue(async () => {
    const card = currentCard();
    if (!card) return;
    const label = pickLabel(choices(query), card);
    if (label === undefined || label === null) return;
    const wouldUndoColleague = label === SKIP && card.labelledElsewhere;
    if (!wouldUndoColleague) {
      card.unsaved = label;
      await saveLabels([{card, label}]);
    }
    move(1);
  });
}

function confirmScreen() {
  if (pendingScreenChanges) return;
  if (isEnlarged()) toggleEnlarged();
  else enqueueScreenChange(saveScreenAndLoadNext);
}

async function saveScreenAndLoadNext() {
  const undecided = screen.cards
    .map((card, position) => ({card, figure: $("#grid").children[position]}))
    .filter(({card}) => card.saved === undefined || card.unsaved !== undefined);
  const unseen = undecided.find(({card, figure}) => card.unsaved === undefined && !hasBeenShown(figure));
  if (unseen) {
    unseen.figure.scrollIntoView();
    showMessage(
      "Nothing was saved yet, because some of these pictures have not been shown. Look at them, and confirm again.",
    );
    return;
  }
  if (undecided.length) {
    await saveLabels(undecided.map(({card, figure}) => ({card, label: labelToConfirm(card, figure)})));
  }
  await loadScreen(screen.view);
  enterAllowedFrom = performance.now() + GLANCE_MS;
}

function hasBeenShown(figure) {
  return seenFigures.has(figure) && figure.firstChild.complete;
}

function labelToConfirm(card, figure) {
  if (card.unsaved !== undefined) return card.unsaved;
  if (!figure.firstChild.naturalWidth) return SKIP;  // Its picture failed to load.
  return screen.view === "suspects" ? card.label : card.choices[0];
}

async function undo() {
  if (!undoStack.length) return;
  try {
    await postChanges(undoStack.at(-1).changes);
  } catch (error) {
    if (error.labels) undoStack.pop();  // After a conflict, this step can never be undone.
    throw error;
  }
  screen = undoStack.pop().screen;
  for (const card of screen.cards) card.unsaved = undefined;
  const {status} = await requestJson("status", {});
  $("#status").textContent = status;
}

// ---- Choosing

function move(step) {
  if (screen.cards[screen.position + step]) screen.position += step;
  $("#grid").children[screen.position]?.scrollIntoView({block: "nearest"});
}

// Returns the classes that the number keys stand for. With nine classes or fewer, each class keeps its number.
function choices(query = $("#find").value) {
  const likeliest = currentCard()?.choices ?? [];
  const typed = query.normalize().trim().toLowerCase();
  if (!typed) return classNames.size <= MAX_CHOICES ? [...classNames.keys()] : likeliest.slice(0, MAX_CHOICES);

  const likeliestFirst = [...new Set([...likeliest, ...classNames.keys()])];
  return likeliestFirst
    .filter(id => `${classNames.get(id)} ${id}`.normalize().toLowerCase().includes(typed))
    .sort((a, b) => matchRank(a, typed) - matchRank(b, typed))
    .slice(0, MAX_CHOICES);
}

// Ranks a whole name before the start of one, and that before any other match.
function matchRank(id, typed) {
  const name = classNames.get(id).toLowerCase();
  if (name === typed) return 0;
  return name.startsWith(typed) ? 1 : 2;
}

// ---- Drawing

function captionText(card) {
  if (card.unsaved !== undefined) return `${nameOf(card.unsaved)} (not saved)`;
  if (card.saved === SKIP) return "skipped";
  if (card.saved !== undefined) return nameOf(card.saved);
  if (screen.view === "suspects") return `${nameOf(card.label)}\nor ${nameOf(card.choices[0])}?`;
  return nameOf(card.choices[0]);
}

function stateClass(card) {
  if (card.unsaved !== undefined) return "unsaved";
  if (card.saved === SKIP) return "skipped";
  return card.saved ? "saved" : "";
}

// Returns the card's figure. An existing one is used again, so that it keeps its picture and still counts as seen.
function figureFor(card, position) {
  let figure = $("#grid").children[position];
  if (figure?.uri !== card.uri) {
    const picture = element("img", {src: pictureUrl(card.uri, THUMBNAIL_SIDE), alt: `Cannot show ${card.path}`});
    figure = element("figure", {uri: card.uri, title: card.path}, picture, element("figcaption"));
    visibility.observe(figure);
  }
  figure.className = `card ${position === screen.position ? "current" : ""} ${stateClass(card)}`;
  figure.lastChild.textContent = captionText(card);
  figure.onclick = () => {
    unblockEnter();
    enqueue(() => {
      screen.position = position;
    });
  };
  figure.ondblclick = toggleEnlarged;
  return figure;
}

// Returns the key that picks the choice at that position, or "" if none does.
function keyForChoice(position) {
  if ($("#find").value) return position === 0 ? "Enter" : "";
  const digit = `${position + 1}`;
  return startsAClassName(digit) ? "" : digit;
}

function buttonFor(id, position) {
  const onclick = () => {
    enterAllowedFrom = BLOCKED;
    labelCurrentCard(() => id);
  };
  return element("button", {onclick}, element("kbd", {textContent: keyForChoice(position)}), nameOf(id));
}

function drawGrid() {
  const shown = $("#grid").children;
  const figures = screen.cards.map(figureFor);
  const hasChanged = figures.length !== shown.length || figures.some((figure, position) => figure !== shown[position]);
  if (hasChanged) $("#grid").replaceChildren(...figures);
}

function drawChoices(card) {
  const buttons = card ? choices().map(buttonFor) : [];
  const focusedPosition = [...$("#choices").children].indexOf(document.activeElement);
  $("#choices").replaceChildren(...buttons);
  if (card && !buttons.length) $("#choices").append(element("p", {textContent: "No class matches."}));
  buttons[focusedPosition]?.focus();
}

function draw() {
  const card = currentCard();
  const showsSuspects = screen.view === "suspects";
  drawGrid();
  drawChoices(card);
  $("#path").textContent = card?.path ?? "";
  $("#keep").hidden = !showsSuspects;
  $("#confirm span").textContent = showsSuspects ? "Keep the other labels" : "Confirm this screen";
  if (card && isEnlarged()) $("#large").src = pictureUrl(card.uri, LARGE_SIDE);
  for (const tab of document.querySelectorAll("[data-view]")) {
    tab.classList.toggle("current", tab.dataset.view === screen.view);
  }
}

function toggleEnlarged() {
  $("#large").hidden = !$("#large").hidden;
  draw();
}

// ---- Keys and buttons

const keepLabel = () => labelCurrentCard((_, card) => card?.label);
const labelAsNone = () => labelCurrentCard(() => NONE);
const skipCard = () => labelCurrentCard(() => SKIP);
const undoLastChange = () => enqueueScreenChange(undo);
const SHORTCUTS = {
  "0": labelAsNone,
  "=": keepLabel,
  "Delete": skipCard,
  " ": toggleEnlarged,
  "/": () => $("#find").focus(),
};

// Enter picks the first match of a typed name, or closes the large picture, or else confirms the screen.
function onEnter({repeat, ctrlKey, metaKey}) {
  if ($("#find").value) {
    labelCurrentCard(matches => matches[0]);
    enterAllowedFrom = BLOCKED;
  } else if (isEnlarged()) {
    toggleEnlarged();
    enterAllowedFrom = BLOCKED;
  } else if (!repeat && (ctrlKey || metaKey || performance.now() >= enterAllowedFrom)) {
    confirmScreen();
  } else if (enterAllowedFrom === BLOCKED) {
    enqueue(() => showMessage("To confirm the whole screen, press Ctrl+Enter."));
  }
  if (!$("#find").value) $("#grid").focus();
}

function onEscape() {
  $("#find").value = "";
  $("#grid").focus();
  $("#large").hidden = true;
  draw();
}

function onArrow(step) {
  unblockEnter();
  $("#grid").focus({preventScroll: true});
  enqueue(() => move(step));
}

function onDigit(digit) {
  unblockEnter();
  labelCurrentCard(classIds => classIds[digit - 1]);
}

// Returns what a key does, or null to leave it to the browser.
function actionFor(event) {
  const {key, target} = event;
  const hasCommandKey = event.ctrlKey || event.metaKey;
  if (event.isComposing || event.keyCode === IME_KEY_CODE) return null;
  const pressesButton = target.matches("button, a") && [" ", "Enter"].includes(key) && !hasCommandKey;
  if (pressesButton) return null;
  if (key === "Enter") return () => onEnter(event);
  if (hasCommandKey || event.altKey) return key === "z" && !$("#find").value ? undoLastChange : null;
  if (key === "Escape") return onEscape;
  if (target === $("#find")) return null;

  const step = arrowStep(key);
  if (step) return () => onArrow(step);
  if (event.repeat && /^(\d|=|Delete)$/.test(key)) return () => {};  // A held key labels only once.
  if (/^\d$/.test(key) && startsAClassName(key)) return null;
  if (/^[1-9]$/.test(key)) return () => onDigit(Number(key));
  return SHORTCUTS[key] ?? null;
}

function typesText({key, ctrlKey, metaKey}) {
  if (ctrlKey || metaKey) return false;
  if (key.length === 1) return key !== " ";
  return key === "Dead" || key === "Process";  // the start of an accented or composed character
}

addEventListener("keydown", event => {
  const action = actionFor(event);
  if (action) {
    event.preventDefault();
    action();
  } else if (event.key === "Enter" && event.repeat) {
    event.preventDefault();  // A held Enter presses a button only once.
  } else if (typesText(event)) {
    $("#find").focus();
  }
});

// After a click, Space and Enter must not press that button again.
addEventListener("click", event => {
  const isByMouse = event.detail > 0;
  if (isByMouse && event.target.closest("button")) $("#grid").focus({preventScroll: true});
});

$("#keep").onclick = keepLabel;
$("#none").onclick = labelAsNone;
$("#skip").onclick = skipCard;
$("#undo").onclick = undoLastChange;
$("#enlarge").onclick = toggleEnlarged;
$("#large").onclick = toggleEnlarged;
$("#confirm").onclick = () => {
  // A second click or Enter on the button, straight after the first, is not about the new screen.
  if (enterAllowedFrom === BLOCKED || performance.now() >= enterAllowedFrom) confirmScreen();
};
$("#find").oninput = () => {
  enterAllowedFrom = BLOCKED;
  draw();
};
for (const tab of document.querySelectorAll("[data-view]")) {
  tab.onclick = () => enqueueScreenChange(() => loadScreen(tab.dataset.view));
}
enqueueScreenChange(() => loadScreen("suggested"));
