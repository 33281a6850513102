// The review page: shows a screen of images with their likeliest classes, to be confirmed or corrected.
// Its rule is that it saves no label that the user has not seen and meant. So each key or click is turned into a
// decision at once, from what is on the screen at that moment. Only the saving waits for the server.
import {$, NONE, about, arrowStep, showError, showMessage} from "../common.js";
import {draw, isEnlarged, isInView, noteSeenCards, pictureOf, select, setEnlarged} from "./drawing.js";
import {confirm, decide, hasUnsavedWork, isScreenChanging, openView, undo} from "./saving.js";
import {SKIP, choices, currentCard, isUndecided, screen, startsAClassName} from "./screen.js";

const GLANCE_MS = 600;  // before pictures that a confirmation brought into view can be confirmed
const BOUNCE_MS = 300;  // The same key again within this time is a slip, if it now stands for another class.
const IME_KEY_CODE = 229;  // a key that an input method is handling

let confirmAllowedFrom = 0;
let isEnterBlocked = false;  // After an Enter that meant something else, a bare one confirms nothing until another key.
let lastChoice;  // the position among the choices, the class, the card and the time

// ---- Deciding

// Labels the current card and moves on. Returns whether it did.
function labelCurrentCard(label) {
  const card = currentCard();
  if (isScreenChanging() || !card || label === undefined || label === null) return false;
  if (!isInView(card)) {
    select(screen.position);
    showMessage("Nothing was saved, because the selected image was out of view. Here it is.");
    return false;
  }
  showMessage("");
  $("#find").value = "";
  decide(card, label);
  select(screen.position + 1);
  return true;
}

// Gives the current card the class at that position among the choices.
function pickChoice(position) {
  const card = currentCard();
  const query = $("#find").value;
  const label = choices(query)[position];
  if (query && label === undefined) return showError(`No class matches "${query}".`);
  if (!query && isRepeatedBlindly(position, label)) {
    return showMessage("That key now stands for another class, so it was not taken again.");
  }
  if (labelCurrentCard(label)) lastChoice = query ? undefined : {position, label, card, time: performance.now()};
}

// Says whether a choice repeats the last one before that has settled, though it now means another class.
function isRepeatedBlindly(position, label) {
  if (lastChoice?.position !== position || lastChoice.label === label) return false;
  return lastChoice.card.pending.length > 0 || performance.now() - lastChoice.time < BOUNCE_MS;
}

async function confirmScreen() {
  if (isScreenChanging() || performance.now() < confirmAllowedFrom) return;
  if (isEnlarged()) return setEnlarged(false);
  noteSeenCards();
  const undecided = screen.cards.filter(isUndecided);
  const unseen = undecided.find(card => !card.seen);
  if (unseen) {
    showMessage("Nothing was saved yet, because some pictures have not been shown. Look at them, and confirm again.");
    select(screen.cards.indexOf(unseen), "start");
  } else {
    showMessage("");
    await confirm(undecided.map(card => ({card, label: labelToConfirm(card)})));
  }
  confirmAllowedFrom = performance.now() + GLANCE_MS;
}

function labelToConfirm(card) {
  if (!pictureOf(card).naturalWidth) return SKIP;  // Its picture failed to load.
  return screen.view === "suspects" ? card.label : card.choices[0];
}

function selectByHand(position) {
  if (isScreenChanging()) return;
  isEnterBlocked = false;
  lastChoice = undefined;
  select(position);
}

const keepLabel = () => labelCurrentCard(currentCard()?.doubted);
const labelAsNone = () => labelCurrentCard(NONE);
const skipCard = () => labelCurrentCard(SKIP);
const toggleEnlarged = () => setEnlarged(!isEnlarged());

// ---- Keys

const SHORTCUTS = {
  "0": labelAsNone,
  "=": keepLabel,
  "Delete": skipCard,
  " ": toggleEnlarged,
  "/": () => $("#find").focus(),
};

// Enter picks the first match of a typed name, or closes the large picture, or else confirms the screen.
function onEnter({ctrlKey, metaKey}) {
  if ($("#find").value) {
    pickChoice(0);
    isEnterBlocked = true;
  } else if (isEnlarged()) {
    setEnlarged(false);
    isEnterBlocked = true;
  } else if (ctrlKey || metaKey || !isEnterBlocked) {
    isEnterBlocked = false;
    confirmScreen();
  } else if (!$("#message").classList.contains("failed")) {
    showMessage("To confirm the whole screen, press Ctrl+Enter.");
  }
  if (!$("#find").value) focusGrid();
}

function onEscape() {
  $("#find").value = "";
  focusGrid();
  setEnlarged(false);
}

function onArrow(step) {
  focusGrid();
  selectByHand(screen.position + step);
}

function onDigit(digit) {
  isEnterBlocked = false;
  pickChoice(digit - 1);
}

function focusGrid() {
  $("#grid").focus({preventScroll: true});
}

// Returns what a key does, or null to leave it to the browser.
function actionFor(event) {
  const {key, target} = event;
  const hasCommandKey = event.ctrlKey || event.metaKey;
  if (event.isComposing || event.keyCode === IME_KEY_CODE) return null;
  const pressesButton = target.matches("button, a") && [" ", "Enter"].includes(key) && !hasCommandKey;
  if (pressesButton) return null;
  if (key === "Enter") return () => onEnter(event);
  if (hasCommandKey || event.altKey) return key === "z" && !$("#find").value ? undo : null;
  if (key === "Escape") return onEscape;
  if (target === $("#find")) return null;

  const step = arrowStep(key);
  if (step) return () => onArrow(step);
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
    if (!event.repeat || event.key.startsWith("Arrow")) action();  // Any other key acts once, however long it is held.
  } else if (event.key === "Enter" && event.repeat) {
    event.preventDefault();  // A held Enter presses a button only once.
  } else if (typesText(event)) {
    $("#find").focus();
  }
});

// ---- The mouse and touch

// The second click of a double click would land on the next image or screen, so the buttons do not take it.
$("aside").addEventListener("click", event => {
  if (event.detail > 1 && event.target.closest("button")) {
    event.stopPropagation();
    focusGrid();
  }
}, {capture: true});

// After a click, Space and Enter must not press that button again.
addEventListener("click", event => {
  const isByMouse = event.detail > 0;
  if (isByMouse && event.target.closest("button")) focusGrid();
});

$("#grid").onclick = ({target}) => {
  const position = screen.cards.findIndex(card => card.figure.contains(target));
  if (position >= 0) selectByHand(position);
};
$("#grid").ondblclick = ({target}) => setEnlarged(Boolean(currentCard()?.figure.contains(target)));
$("#choices").onclick = ({target}) => {
  const button = target.closest("button");
  if (!button) return;
  isEnterBlocked = true;
  pickChoice([...$("#choices").children].indexOf(button));
};
$("#keep").onclick = keepLabel;
$("#none").onclick = labelAsNone;
$("#skip").onclick = skipCard;
$("#undo").onclick = undo;
$("#enlarge").onclick = toggleEnlarged;
$("#large").onclick = toggleEnlarged;
$("#confirm").onclick = confirmScreen;
$("#find").oninput = () => {
  isEnterBlocked = true;
  draw();
};
for (const tab of document.querySelectorAll("[data-view]")) {
  tab.onclick = () => openView(tab.dataset.view);
}
addEventListener("beforeunload", event => {
  if (hasUnsavedWork()) event.preventDefault();
});

$("#name").textContent = about.name;
openView("suggested");
