// The images: the matches, the line, and then the nearest others. More load as their end nears the window.
import {$, THUMBNAIL_SIDE, element, pictureUrl} from "../common.js";
import {answerName, fileName, labelName, partOfFile, percent, strengthText} from "./format.js";
import {isSelected, selectedCount, toggle} from "./selection.js";
import {on, page, questions} from "./state.js";
import {moveCut} from "./toolbar.js";
import {viewCard} from "./viewer.js";
import {icon, showFailure, singleClick} from "./widgets.js";

const MIN_RATIO = 0.75;  // Width to height. A picture beyond these limits is cropped.
const MAX_RATIO = 2.2;
const LOAD_MARGIN = "900px";
const STEP_KEYS = {ArrowLeft: -1, ArrowRight: 1};
const ROW_KEYS = {ArrowUp: -1, ArrowDown: 1};

const figures = new Map();  // by card, in order
const endWatcher = new IntersectionObserver(entries => entries.at(-1).isIntersecting && loadMore(), {
  rootMargin: LOAD_MARGIN,
});

// ---- One card

function makeFigure(card, search) {
  const picture = element("img", {loading: "lazy", draggable: false, alt: card.path});
  picture.src = pictureUrl(card.uri, THUMBNAIL_SIDE);
  picture.onerror = () => picture.replaceWith(element("small", {textContent: `Cannot show ${fileName(card.path)}`}));
  const open = element("button", {className: "picture"}, picture);
  open.onclick = singleClick(event => onPictureClick(card, event));
  const tick = element("button", {className: "tick", ariaLabel: "Select", tabIndex: -1}, icon("check"));
  tick.onclick = singleClick(event => toggle(card.position, event.shiftKey));
  const figure = element("figure", {className: "card", title: card.path, card}, open, tick, element("figcaption"));
  figure.style.setProperty("--ratio", Math.min(MAX_RATIO, Math.max(MIN_RATIO, card.width / card.height || 1)));

  const part = partOfFile(card);
  if (part) open.append(element("span", {className: "badge part"}, icon(part.icon), part.text));
  if (search) {
    open.append(element("span", {className: "badge strength", textContent: strengthText(card.strength, search)}));
    const title = "Move the line to just after this image";
    const cutHere = element("button", {className: "cut-here", title, ariaLabel: title, tabIndex: -1}, icon("cut"));
    cutHere.onclick = singleClick(() => moveCut(card.strength));
    figure.append(cutHere);
  }
  drawCaption(figure, card);
  return figure;
}

function onPictureClick(card, event) {
  const isByMouse = event.detail > 0;
  const selects = event.shiftKey || event.ctrlKey || event.metaKey || (isByMouse && selectedCount() > 0);
  if (selects) toggle(card.position, event.shiftKey);
  else viewCard(card, focusCard);
}

// Returns what a caption says of the answers. Under a search it has no probability, which would read as the match's.
function captionParts(card) {
  if (card.unsaved) {
    const name = labelName(card.unsaved.label, questions[card.unsaved.question]);
    return [element("span", {textContent: card.unsaved.hasFailed ? `Not saved: ${name}` : `Saving ${name}…`})];
  }
  if (!questions[0].hasClasses) return [element("span", {textContent: card.answers[0].label ?? fileName(card.path)})];
  const parts = card.answers.map((answer, number) => {
    const mark = answer.answered_by === "user" ? [icon("check")] : [];
    const className = mark.length ? "by-user" : "";
    return element("span", {className}, ...mark, answerName(answer, questions[number]));
  });
  const {probability} = card.answers[0];
  if (probability !== null && card.strength === undefined) {
    parts.splice(1, 0, element("small", {textContent: percent(probability)}));
  }
  return parts;
}

function drawCaption(figure, card) {
  figure.querySelector("figcaption").replaceChildren(...captionParts(card));
  figure.classList.toggle("unsaved", Boolean(card.unsaved?.hasFailed));
}

// ---- All of them

// Makes the figures that are missing, and puts each on its side of the line.
function drawCards() {
  const {list} = page;
  if (!list) return;
  const {matchCount} = list;
  const matches = [];
  const others = [];
  for (const card of list.cards) {
    if (!figures.has(card)) figures.set(card, makeFigure(card, list.search));
    (card.position < matchCount ? matches : others).push(figures.get(card));
  }
  fill($("#matches"), matches);
  fill($("#others"), others);
  drawSelection();

  $("#line").hidden = !list.search || !list.total || !(others.length || list.isFullyLoaded);
  $("#line h3").textContent = lineText(list);
  $("#fewer").disabled = !matchCount;
  $("#more").disabled = matchCount === list.total;
  endWatcher.disconnect();
  if (!list.isFullyLoaded) endWatcher.observe($("#end"));  // which reports at once if the end is still near
}

// Gives a container those children. It only appends if that is enough, which leaves the focus where it is.
function fill(container, children) {
  const present = [...container.children];
  const onlyGrows = present.every((child, place) => child === children[place]);
  if (onlyGrows) container.append(...children.slice(present.length));
  else container.replaceChildren(...children);
}

function lineText(list) {
  if (list.matchCount === list.total) return "There are no other images";
  return list.search?.is_text ? "Not matches: the nearest other images" : "Less similar images";
}

function drawSelection() {
  for (const [card, figure] of figures) {
    figure.classList.toggle("selected", isSelected(card.position));
    figure.querySelector(".tick").ariaPressed = `${isSelected(card.position)}`;
  }
}

// While another list loads, the last one stays in sight, and cannot be pressed.
function onNewList() {
  $("#grid").inert = !page.list;
  $("#end button").hidden = true;
  if (!page.list) return;
  figures.clear();
  scrollTo(0, 0);
  drawCards();
}

export function emptyGrid() {
  figures.clear();
  $("#matches").replaceChildren();
  $("#others").replaceChildren();
  $("#line").hidden = true;
}

function focusCard(card) {
  figures.get(card)?.querySelector(".picture").focus();
}

async function loadMore() {
  const {list} = page;
  $("#end button").hidden = true;
  try {
    await list?.loadMore();
  } catch (error) {
    if (list !== page.list) return;
    $("#end button").hidden = false;
    showFailure("cards", "No more images could be loaded.", error, loadMore);
  }
}

// Moves the line past the next image, or past all that are equally strong.
function stepCut(direction) {
  const {search, cut} = page.list;
  const strengths = search.steps.map(([strength]) => strength);
  const weakestMatch = strengths.findLastIndex(strength => strength >= cut);
  moveCut(strengths[weakestMatch + direction] ?? strengths[0] + 0.0001);
}

// ---- Keys

// Returns the figure in the next row up or down whose middle is nearest to this one's.
function figureInNextRow(all, figure, direction) {
  const middle = other => other.offsetLeft + other.offsetWidth / 2;
  const distance = other => Math.abs(middle(other) - middle(figure));
  const beyond = all.filter(other => direction * (other.offsetTop - figure.offsetTop) > 0);
  const rowTop = beyond.at(direction > 0 ? 0 : -1)?.offsetTop;
  const row = beyond.filter(other => other.offsetTop === rowTop);
  return row.sort((one, other) => distance(one) - distance(other))[0];
}

function onKey(event) {
  const figure = event.target.closest(".card");
  if (!figure || event.altKey) return;
  const all = [...figures.values()];
  if (event.key === " ") {
    if (!event.repeat) toggle(figure.card.position, event.shiftKey);
  } else if (event.key in STEP_KEYS) {
    focusCard(all[all.indexOf(figure) + STEP_KEYS[event.key]]?.card);
  } else if (event.key in ROW_KEYS) {
    focusCard(figureInNextRow(all, figure, ROW_KEYS[event.key])?.card);
  } else {
    return;
  }
  event.preventDefault();
}

export function startGrid() {
  on(["list"], onNewList);
  on(["cards", "cut"], drawCards);
  on(["selection"], drawSelection);
  on(["answers"], () => figures.forEach(drawCaption));
  $("#fewer").onclick = () => stepCut(-1);
  $("#more").onclick = () => stepCut(1);
  $("#end button").onclick = loadMore;
  $("#grid").onkeydown = onKey;
}
