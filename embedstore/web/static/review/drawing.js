// Draws the screen, and notes which of its pictures the user has had in view.
import {$, LARGE_SIDE, THUMBNAIL_SIDE, element, nameOf, pictureUrl} from "../common.js";
import {SKIP, choices, currentCard, screen, startsAClassName} from "./screen.js";

const MIN_VISIBLE_SHARE = 0.7;  // of a card's height, for it to count as in view
const NOTHING_LEFT = {
  suggested: "Nothing is left to label, apart from any skipped images and near copies of labelled ones.",
  suspects: "No label looks wrong.",
};

// ---- What is in view

export function isEnlarged() {
  return !$("#large").hidden;
}

export function pictureOf(card) {
  return card.figure.firstChild;
}

export function isInView(card) {
  if (isEnlarged()) return card === currentCard();
  const figure = card.figure.getBoundingClientRect();
  const grid = $("#grid").getBoundingClientRect();
  const visibleHeight = Math.min(figure.bottom, grid.bottom) - Math.max(figure.top, grid.top);
  return visibleHeight >= MIN_VISIBLE_SHARE * Math.min(figure.height, grid.height);
}

export function noteSeenCards() {
  for (const card of screen.cards) {
    if (card.figure && pictureOf(card).complete && isInView(card)) card.seen = true;
  }
}

// Selects a card and scrolls to it. `block` is as for scrollIntoView.
export function select(position, block = "nearest") {
  if (screen.cards[position]) screen.position = position;
  draw();
  currentCard()?.figure.scrollIntoView({block});
}

export function setEnlarged(isWanted) {
  $("#large").hidden = !isWanted || !currentCard();
  draw();
}

// Shows cards that were loaded or brought back.
export function showNewScreen() {
  const isSameScreen = screen.cards.length && screen.cards[0].figure?.isConnected;
  if (!isSameScreen) {
    $("#large").hidden = true;
    const figures = screen.cards.map(figureFor);
    $("#grid").replaceChildren(...figures);
    if (!figures.length) $("#grid").append(element("p", {id: "empty", textContent: NOTHING_LEFT[screen.view]}));
    $("#grid").scrollTo(0, 0);
  }
  select(screen.position);
}

// ---- Drawing

// Returns the card's figure. After an undo it is the one that the card had, which has its picture already.
function figureFor(card) {
  if (!card.figure) {
    const picture = element("img", {src: pictureUrl(card.uri, THUMBNAIL_SIDE), alt: `Cannot show ${card.path}`});
    picture.onload = noteSeenCards;
    picture.onerror = noteSeenCards;
    card.figure = element("figure", {title: card.path}, picture, element("figcaption"));
  }
  return card.figure;
}

function captionText(card) {
  if (card.pending.length) return card.pending.at(-1) === SKIP ? "skipped" : `${nameOf(card.pending.at(-1))} (saving…)`;
  if (card.unsaved !== undefined) return `${card.unsaved === SKIP ? "skipped" : nameOf(card.unsaved)} (not saved)`;
  if (card.saved === SKIP) return "skipped";
  if (card.saved !== undefined) return nameOf(card.saved);
  if (screen.view === "suspects") return `${nameOf(card.label)}\nor ${nameOf(card.choices[0])}?`;
  return nameOf(card.choices[0]);
}

function stateClass(card) {
  if (card.pending.length) return "pending";
  if (card.unsaved !== undefined) return "unsaved";
  if (card.saved === SKIP) return "skipped";
  return card.saved ? "saved" : "";
}

// Returns the key that picks the choice at that position, or "" if none does.
function keyForChoice(position) {
  if ($("#find").value) return position === 0 ? "Enter" : "";
  const digit = `${position + 1}`;
  return startsAClassName(digit) ? "" : digit;
}

// Buttons that stay the same are kept, so that a save that ends in the middle of a click does not swallow it.
function drawChoices(card) {
  const buttons = (card ? choices($("#find").value) : []).map((id, position) => {
    const key = element("kbd", {textContent: keyForChoice(position)});
    return element("button", {className: "quiet", value: id}, key, nameOf(id));
  });
  const wanted = card && !buttons.length ? [element("p", {textContent: "No class matches."})] : buttons;
  const shown = [...$("#choices").children];
  if (wanted.length === shown.length && wanted.every((node, position) => node.isEqualNode(shown[position]))) return;
  const focusedPosition = shown.indexOf(document.activeElement);
  $("#choices").replaceChildren(...wanted);
  buttons[focusedPosition]?.focus();
}

// New elements are made for each card, since an old one would go on showing the last picture while the next loads.
function drawLarge(card) {
  if ($("#large").dataset.uri !== card.uri) {
    const pictures = [THUMBNAIL_SIDE, LARGE_SIDE].map(side => element("img", {src: pictureUrl(card.uri, side), alt: ""}));
    $("#large").replaceChildren(...pictures, element("p"));
    $("#large").dataset.uri = card.uri;
  }
  Object.assign($("#large p"), {textContent: captionText(card), className: stateClass(card)});
}

export function draw() {
  const current = currentCard();
  const showsSuspects = screen.view === "suspects";
  for (const card of screen.cards) {
    card.figure.className = `card ${card === current ? "current" : ""} ${stateClass(card)}`;
    card.figure.lastChild.textContent = captionText(card);
  }
  drawChoices(current);
  if (current && isEnlarged()) drawLarge(current);

  const unsavedCount = screen.cards.filter(card => card.unsaved !== undefined).length;
  $("#unsaved").hidden = !unsavedCount;
  $("#unsaved").textContent = `${unsavedCount} not saved. Confirm the screen to try again.`;
  $("#path").textContent = current?.path ?? "";
  $("#keep").hidden = !showsSuspects;
  $("#confirm span").textContent = showsSuspects ? "Keep the other labels" : "Confirm this screen";
  for (const tab of document.querySelectorAll("[data-view]")) {
    tab.setAttribute("aria-pressed", tab.dataset.view === screen.view);
  }
  noteSeenCards();
}

$("#grid").addEventListener("scroll", noteSeenCards);
addEventListener("resize", noteSeenCards);
